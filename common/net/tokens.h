#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

// The file of tokens that a coordinator accepts. Each line is a role and a token. # begins a
// comment.
namespace lockstep {

inline constexpr size_t kShortestToken = 16;

enum class Role : uint8_t { kOperator, kWorker, kViewer, kTrainer };
inline constexpr std::array kListedRoles{Role::kOperator, Role::kWorker, Role::kViewer};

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
std::string FormatGrants(std::span<const Grant> grants);

}  // namespace lockstep
