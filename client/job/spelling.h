#pragma once

#include <span>
#include <string>
#include <string_view>

namespace lockstep::client {

// Guesses what a misspelt word means: the candidate with the fewest edits from `word`. There must
// be at least one candidate.
std::string Nearest(std::string_view word, std::span<const std::string> candidates);

}  // namespace lockstep::client
