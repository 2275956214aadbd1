#pragma once

#include <absl/status/status.h>

#include "lockstep/v1/job.pb.h"

namespace lockstep::builtin {

// Plays one trainer's part in a job with a built-in model. `spec` must be complete. An error is a
// fault in the job's input.
absl::Status Train(const v1::JobSpec& spec);

}  // namespace lockstep::builtin
