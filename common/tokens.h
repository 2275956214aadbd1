#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

// The file of tokens that a coordinator accepts. Each line is a role and a token, or a # comment.
namespace lockstep {

inline constexpr size_t kShortestToken = 16;

enum class Role : uint8_t { kOperator, kWorker, kViewer, kTrainer };

// "operator"
std::string_view NameOf(Role role);

struct Grant {
  bool operator==(const Grant&) const = default;

  // Never a trainer's, which the coordinator derives.
  Role role;
  std::string token;
};

// A new token for each role.
std::vector<Grant> MakeGrants();

// No error quotes the file.
absl::StatusOr<std::vector<Grant>> ReadGrants(const std::filesystem::path& file);
absl::Status WriteGrants(const std::filesystem::path& file, std::span<const Grant> grants);

}  // namespace lockstep
