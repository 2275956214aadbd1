#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

// These helpers turn arbitrary bytes into text that is safe to send and to print, and word the
// details of error messages.
namespace lockstep {

// Returns the candidate with the fewest edits from `word`. There must be at least one candidate.
std::string Nearest(std::string_view word, std::span<const std::string> candidates);

// Returns `bytes` with U+FFFD for each byte that is not part of valid UTF-8. Protobuf strings and
// JSON accept only valid UTF-8.
std::string ValidUtf8(std::string_view bytes);

// Returns ValidUtf8(bytes) with control characters written as escapes, so that the text stays on
// one line and cannot steer a terminal.
std::string Printable(std::string_view bytes);

// Returns the first `limit` bytes of `text`, as valid UTF-8.
inline std::string Clipped(std::string_view text, size_t limit) {
  return ValidUtf8(text.substr(0, limit));
}

// A fingerprint holds the named settings that all trainers and checkpoints of a job must share,
// such as the seed and the batch sizes. It is called `facts` on the wire.
using JobFingerprint = std::map<std::string, std::string>;

// Returns "seed is 1, not 0; ..." for the first few names whose values differ, or "" if none does.
std::string DescribeDifferences(const JobFingerprint& actual, const JobFingerprint& expected);

}  // namespace lockstep
