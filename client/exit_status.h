#pragma once

#include <optional>

#include <absl/status/status.h>

// The exit statuses that `lockstep` has beyond those in common/base/command_line.h, and a way for
// an error to carry one up to main().
namespace lockstep::client {

inline constexpr int kExitUnreachable = 3;
inline constexpr int kExitDenied = 4;
inline constexpr int kExitTimeout = 124;

// Returns `error`, marked so that the program exits with `exit_status` if it ends on this error.
absl::Status WithExitStatus(absl::Status error, int exit_status);
std::optional<int> ExitStatusOf(const absl::Status& error);

}  // namespace lockstep::client
