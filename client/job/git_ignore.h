#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <utility>

#include <absl/status/status.h>

#include "client/job/ignore_rules.h"

namespace lockstep::client {

// Tells what git ignores under a root folder. Within a repository it asks git, which also knows
// what is tracked and what the user excludes everywhere. Elsewhere it reads the .gitignore files.
// All paths are relative to the root, which is "".
class GitIgnore {
 public:
  explicit GitIgnore(std::filesystem::path root) : root_(std::move(root)) {}

  // Call it for each folder, after its parent and before asking about its entries.
  absl::Status Enter(const std::filesystem::path& folder);
  bool Ignores(const std::filesystem::path& path, bool is_folder) const;

  // Says why git could not be asked about a repository. It is empty if git could.
  const std::string& warning() const { return warning_; }

 private:
  absl::Status EnterRoot();
  // `prefix` leads from the top of the repository to `folder`.
  bool Ask(const std::filesystem::path& folder, const std::string& prefix);

  const std::filesystem::path root_;
  // Git has answered for the entries of these folders, and ignores those paths.
  std::set<std::filesystem::path> answered_;
  std::set<std::filesystem::path> ignored_;
  // The rules' paths begin with `prefix_`, as some of them may come from above the root.
  IgnoreRules rules_;
  std::string prefix_;
  std::string warning_;
};

}  // namespace lockstep::client
