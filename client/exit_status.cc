#include "client/exit_status.h"

#include <absl/strings/cord.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>

namespace lockstep::client {

constexpr char kExitPayload[] = "lockstep/exit";

absl::Status WithExitStatus(absl::Status error, int exit_status) {
  error.SetPayload(kExitPayload, absl::Cord(absl::StrCat(exit_status)));
  return error;
}

std::optional<int> ExitStatusOf(const absl::Status& error) {
  const auto payload = error.GetPayload(kExitPayload);
  if (int exit_status = 0; payload && absl::SimpleAtoi(std::string(*payload), &exit_status))
    return exit_status;
  return std::nullopt;
}

}  // namespace lockstep::client
