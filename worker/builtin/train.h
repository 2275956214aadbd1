#pragma once

#include <absl/status/status.h>

#include "lockstep/v1/job.pb.h"

namespace lockstep::builtin {

// Runs one trainer of a job with a built-in model. `spec` must be complete. An error means that the
// job's input is at fault.
absl::Status Train(const v1::JobSpec& spec);

}  // namespace lockstep::builtin
