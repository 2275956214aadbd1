#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/status.h>

// A matcher for the syntax of .gitignore, on top of fnmatch(3).
//
// The git program cannot take its place. The rules of .lockstepignore and code.ignore must work
// outside a repository and on machines without git, and their caller must tell "no rule matches"
// from "a rule keeps it". tests/system/cluster/test_shipping.py compares the results with git's.
namespace lockstep::client {

// Holds a list of rules, of which a later one overrides an earlier one. It is not thread-safe.
class IgnoreRules {
 public:
  // Adds the lines of `text`, which apply within `folder`. Paths are relative, and "" is the top.
  void Add(std::string_view text, std::string_view folder = "");
  // Adds the lines of `file` in the same way, if the file exists.
  absl::Status AddFile(const std::filesystem::path& file, std::string_view folder);
  // Returns whether the last rule that matches leaves the path out, or nothing if no rule matches.
  std::optional<bool> Ignores(std::string_view path, bool is_folder) const;

 private:
  struct Rule {
    // The rule applies within this folder, which is empty or ends in a slash.
    std::string folder;
    // The pattern is split at its slashes.
    std::vector<std::string> parts;
    bool negated = false;
    bool folders_only = false;
  };

  std::vector<Rule> rules_;
};

}  // namespace lockstep::client
