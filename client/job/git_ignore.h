#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <utility>

#include <absl/status/status.h>

#include "client/job/ignore_rules.h"

// Finds the files that git ignores, so that they are not shipped with a job.
namespace lockstep::client {

// Tells what git ignores under a root folder. Within a repository it runs `git status`, as only git
// knows what is tracked and what the user excludes globally. It reads the .gitignore files itself
// where git has no answer: outside a repository, in a folder that its repository ignores whole, and
// where git is missing or fails. All paths are relative to the root, which is "". It is not
// thread-safe.
class GitIgnore {
 public:
  explicit GitIgnore(std::filesystem::path root) : root_(std::move(root)) {}

  // Loads the rules of `folder`. Call this after entering the folder's parent, and before asking
  // about its entries.
  absl::Status Enter(const std::filesystem::path& folder);
  bool Ignores(const std::filesystem::path& path, bool is_folder) const;

  // Returns why git could not be asked about a repository, or an empty string.
  const std::string& warning() const { return warning_; }

 private:
  absl::Status EnterRoot();
  // Records what git ignores in `folder`, and returns false if git fails. `prefix` leads from the
  // top of the repository to `folder`.
  bool AskGit(const std::filesystem::path& folder, const std::string& prefix);

  const std::filesystem::path root_;
  // Git has answered for the entries of the folders in `answered_`, and ignores those in
  // `ignored_`.
  std::set<std::filesystem::path> answered_;
  std::set<std::filesystem::path> ignored_;
  // These rules decide all other entries. Their paths begin with `prefix_`, as some of them may
  // come from above the root.
  IgnoreRules rules_;
  std::string prefix_;
  std::string warning_;
};

}  // namespace lockstep::client
