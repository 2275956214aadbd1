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

// Named values that together define something, such as a job.
using Facts = std::map<std::string, std::string>;

// "seed is 1, not 0; ..." for the first few names whose values differ. Empty if none does.
std::string DescribeDifferences(const Facts& actual, const Facts& expected);

}  // namespace lockstep
