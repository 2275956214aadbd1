#include "client/job/git_ignore.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "common/base/status.h"
#include "common/os/process.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

constexpr char kGitRulesFile[] = ".gitignore";
constexpr char kGitExcludeFile[] = ".git/info/exclude";

// A submodule or a work tree has a .git file in place of the .git folder.
bool IsRepository(const fs::path& folder) {
  std::error_code ignored;
  return fs::is_regular_file(folder / ".git", ignored) ||
         fs::is_directory(folder / ".git/objects", ignored);
}

}  // namespace

absl::Status GitIgnore::Enter(const fs::path& folder) {
  if (folder.empty()) {
    RETURN_IF_ERROR(EnterRoot());
  } else if (IsRepository(root_ / folder)) {
    if (!AskGit(folder, ""))
      RETURN_IF_ERROR(rules_.AddFile(root_ / folder / kGitExcludeFile, prefix_ + folder.string()));
  } else if (answered_.contains(folder.parent_path()) && !ignored_.contains(folder)) {
    answered_.insert(folder);
  }
  const std::string within = prefix_ + folder.string();
  return rules_.AddFile(root_ / folder / kGitRulesFile, absl::StripSuffix(within, "/"));
}

absl::Status GitIgnore::EnterRoot() {
  std::error_code error;
  const fs::path real = fs::canonical(root_, error);
  fs::path top = real;
  while (!IsRepository(top) && top.has_relative_path()) top = top.parent_path();
  if (error || !IsRepository(top)) return absl::OkStatus();
  const std::string prefix = top == real ? "" : real.lexically_relative(top).string() + "/";
  if (AskGit("", prefix)) return absl::OkStatus();

  RETURN_IF_ERROR(rules_.AddFile(top / kGitExcludeFile, ""));
  fs::path above;
  for (const std::string_view name : absl::StrSplit(prefix, '/', absl::SkipEmpty())) {
    RETURN_IF_ERROR(rules_.AddFile(top / above / kGitRulesFile, above.string()));
    above /= name;
    if (rules_.Ignores(above.string(), /*is_folder=*/true).value_or(false)) {
      rules_ = {};
      return absl::OkStatus();
    }
  }
  prefix_ = prefix;
  return absl::OkStatus();
}

bool GitIgnore::AskGit(const fs::path& folder, const std::string& prefix) {
  // Unlike ls-files, status lists a folder only if a rule names it, and not just because all its
  // files are ignored.
  const absl::StatusOr<std::string> answer =
      RunToEnd({"git", "-C", root_ / folder, "--no-optional-locks", "status", "--porcelain", "-z",
                "--ignored=matching", "--untracked-files=normal", "--ignore-submodules=all",
                "--no-renames", "."});
  if (!answer.ok()) {
    const std::string_view cause = answer.status().message();
    warning_ = absl::StrCat("git did not say what it tracks in ", (root_ / folder).string(),
                            ", so the ignore files alone decide what is shipped (",
                            cause.substr(0, cause.find('\n')), ")");
    return false;
  }
  for (std::string_view entry : absl::StrSplit(*answer, absl::ByChar('\0'))) {
    if (!absl::ConsumePrefix(&entry, "!! ")) continue;
    // A repository that ignores the whole folder, as one of dotfiles does, has no say within it.
    if (entry.ends_with('/') && prefix.starts_with(entry)) return true;
    if (absl::ConsumePrefix(&entry, prefix))
      ignored_.insert(folder / absl::StripSuffix(entry, "/"));
  }
  answered_.insert(folder);
  return true;
}

bool GitIgnore::Ignores(const fs::path& path, bool is_folder) const {
  if (answered_.contains(path.parent_path())) return ignored_.contains(path);
  return rules_.Ignores(prefix_ + path.string(), is_folder).value_or(false);
}

}  // namespace lockstep::client
