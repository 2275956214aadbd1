#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// The candidate with the fewest edits from `word`. There must be at least one.
std::string Nearest(std::string_view word, std::span<const std::string> candidates);

// `bytes` with anything that is not UTF-8 replaced. Protobuf strings and JSON take nothing else.
std::string ValidUtf8(std::string_view bytes);

// The same, and with control characters written as escapes, so that it stays text on one line of a
// terminal.
std::string Printable(std::string_view bytes);

// The first `limit` bytes of `text`, as valid UTF-8.
inline std::string Clipped(std::string_view text, size_t limit) {
  return ValidUtf8(text.substr(0, limit));
}

// Named values that together define something, such as a job.
using JobFingerprint = std::map<std::string, std::string>;

// "seed is 1, not 0; ..." for the first few names whose values differ. Empty if none does.
std::string DescribeDifferences(const JobFingerprint& actual, const JobFingerprint& expected);

}  // namespace lockstep
