#pragma once

#include <absl/status/statusor.h>

#include "lockstep/v1/job.pb.h"

namespace lockstep::client {

// Reads the job's code.dir, less what docs/jobs.md says is left out.
absl::StatusOr<v1::Code> PackCode(const v1::JobSpec& spec);

}  // namespace lockstep::client
