#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

// This file reads and writes the list of tokens that a coordinator accepts. Each line of that list
// is a role and a token, and # begins a comment.
namespace lockstep {

inline constexpr size_t kShortestToken = 16;

enum class Role : uint8_t { kOperator, kWorker, kViewer, kTrainer };
// The list never holds a trainer's token, which the coordinator derives for each job.
inline constexpr std::array kListedRoles{Role::kOperator, Role::kWorker, Role::kViewer};

// Returns the role as the list spells it, such as "operator".
std::string_view NameOf(Role role);

// A Grant is one line of the list: it gives a role to whoever sends the token.
struct Grant {
  bool operator==(const Grant&) const = default;

  // The role is one of kListedRoles.
  Role role;
  std::string token;
};

// Returns a new token for each of kListedRoles.
std::vector<Grant> MakeGrants();

// Reads the list. An error never quotes the file, which holds secrets.
absl::StatusOr<std::vector<Grant>> ReadGrants(const std::filesystem::path& file);
std::string FormatGrants(std::span<const Grant> grants);

}  // namespace lockstep
