#pragma once

#include <absl/status/status.h>

#include "lockstep/optimizers.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep::builtin {

// Returns the learning rates of a job that has so many steps.
Schedule MakeSchedule(const v1::JobSpec& spec, int64_t job_steps);

// Runs one trainer of a job with a built-in model. `spec` must be complete. An error means that the
// job's input is at fault.
absl::Status Train(const v1::JobSpec& spec);

}  // namespace lockstep::builtin
