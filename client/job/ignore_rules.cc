#include "client/job/ignore_rules.h"

#include <fnmatch.h>

#include <ranges>
#include <span>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "common/base/status.h"
#include "common/os/files.h"

namespace lockstep::client {
namespace {

using Parts = std::span<const std::string>;

bool Matches(Parts pattern, Parts path) {
  if (pattern.empty() || path.empty()) return pattern.empty() && path.empty();
  if (pattern[0] == "**") {
    return pattern.size() == 1 || Matches(pattern.subspan(1), path) ||
           Matches(pattern, path.subspan(1));
  }
  return fnmatch(pattern[0].c_str(), path[0].c_str(), 0) == 0 &&
         Matches(pattern.subspan(1), path.subspan(1));
}

}  // namespace

void IgnoreRules::Add(std::string_view text, std::string_view folder) {
  absl::ConsumePrefix(&text, "\xEF\xBB\xBF");
  for (std::string_view line : absl::StrSplit(text, absl::ByAnyChar("\r\n"))) {
    while (line.ends_with(' ') && !line.ends_with("\\ ")) line.remove_suffix(1);
    if (line.empty() || line.starts_with('#')) continue;
    Rule& rule =
        rules_.emplace_back(Rule{.folder = absl::StrCat(folder, folder.empty() ? "" : "/")});
    rule.negated = absl::ConsumePrefix(&line, "!");
    rule.folders_only = absl::ConsumeSuffix(&line, "/");
    rule.parts = absl::StrSplit(line, '/', absl::SkipEmpty());
    if (!absl::StrContains(line, '/')) rule.parts.insert(rule.parts.begin(), "**");
    if (line.empty()) rules_.pop_back();
  }
}

absl::Status IgnoreRules::AddFile(const std::filesystem::path& file, std::string_view folder) {
  if (std::error_code ignored; !exists(file, ignored)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file, kMaxSettingsBytes));
  // UTF-16 has zero bytes, at which fnmatch would cut each pattern short.
  if (absl::StrContains(text, '\0')) return BadInput(file.string(), " is not UTF-8; save it so");
  Add(text, folder);
  return absl::OkStatus();
}

std::optional<bool> IgnoreRules::Ignores(std::string_view path, bool is_folder) const {
  for (const Rule& rule : std::views::reverse(rules_)) {
    if ((rule.folders_only && !is_folder) || !path.starts_with(rule.folder)) continue;
    const std::vector<std::string> parts = absl::StrSplit(path.substr(rule.folder.size()), '/');
    if (Matches(rule.parts, parts)) return !rule.negated;
  }
  return std::nullopt;
}

}  // namespace lockstep::client
