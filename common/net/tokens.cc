#include "common/net/tokens.h"

#include <algorithm>
#include <array>
#include <set>

#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "common/base/status.h"
#include "common/net/credentials.h"

namespace lockstep {

std::string_view NameOf(Role role) {
  return std::array{"operator", "worker", "viewer", "trainer"}.at(static_cast<size_t>(role));
}

std::vector<Grant> MakeGrants() {
  std::vector<Grant> grants;
  grants.reserve(kListedRoles.size());
  for (const Role role : kListedRoles) grants.push_back({role, MakeSecret()});
  return grants;
}

absl::StatusOr<std::vector<Grant>> ReadGrants(const std::filesystem::path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file, kMaxSettingsBytes));
  std::vector<Grant> grants;
  std::set<std::string> seen;
  int number = 0;
  for (const std::string_view line :
       absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n')) {
    const std::string where = absl::StrCat(file.string(), ":", ++number, ": ");
    std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t\r"), absl::SkipEmpty());
    words.erase(std::ranges::find(words, '#', [](const std::string& word) { return word[0]; }),
                words.end());
    if (words.empty()) continue;
    const auto* role = std::ranges::find(kListedRoles, words[0], NameOf);
    if (words.size() != 2 || role == kListedRoles.end()) {
      return BadInput(where, "write operator, worker or viewer, a space, and the token");
    }
    if (words[1].size() < kShortestToken || !IsTokenText(words[1])) {
      return BadInput(where, "a token has ", kShortestToken, " to 1024 ASCII characters");
    }
    if (!seen.insert(words[1]).second) {
      return BadInput(where, "this token is listed twice");
    }
    grants.push_back({*role, words[1]});
  }
  if (grants.empty()) return BadInput(file.string(), " holds no token");
  return grants;
}

std::string FormatGrants(std::span<const Grant> grants) {
  std::string text;
  for (const Grant& grant : grants)
    absl::StrAppend(&text, NameOf(grant.role), " ", grant.token, "\n");
  return text;
}

}  // namespace lockstep
