#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/status.h>

namespace lockstep::client {

// Rules as in a .gitignore. A later one overrides an earlier one.
class IgnoreRules {
 public:
  // Adds the lines of `text`, which apply within `folder`. Paths are relative, and "" is the top.
  void Add(std::string_view text, std::string_view folder = "");
  // The same for the lines of a file, if it exists.
  absl::Status AddFile(const std::filesystem::path& file, std::string_view folder);
  // Whether the last rule that matches leaves the path out. Absent if no rule matches.
  std::optional<bool> Ignores(std::string_view path, bool is_folder) const;

 private:
  struct Rule {
    // Empty, or ending in a slash.
    std::string folder;
    std::vector<std::string> parts;
    bool negated = false;
    bool folders_only = false;
  };

  std::vector<Rule> rules_;
};

}  // namespace lockstep::client
