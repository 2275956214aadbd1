#pragma once

#include <string>
#include <string_view>

#include <absl/status/statusor.h>
#include <nlohmann/json_fwd.hpp>

#include "lockstep/v1/job_service.pb.h"

// The one-line results and warnings that several commands print.
namespace lockstep::client {

// Prints what a command has done: `object` if `as_json`, and otherwise `line`.
void PrintResult(bool as_json, const nlohmann::ordered_json& object, std::string_view line);

// Prints the state of `job` after `pause`, `resume` or `cancel`. `status` is the coordinator's
// answer about that job, and `activity` is what to say unless the job is paused or has ended.
absl::Status PrintJobState(bool as_json, const std::string& job,
                           const v1::GetStatusResponse& status, std::string_view activity);

// Prints a warning on standard error, with control characters escaped.
void PrintWarning(std::string_view text);

}  // namespace lockstep::client
