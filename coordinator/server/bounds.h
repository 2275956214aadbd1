#pragma once

#include <absl/status/status.h>

#include "lockstep/v1/trainer_service.pb.h"

namespace lockstep::coordinator {

// Refuses a trainer's request if a count is beyond any real job's, or if something that would be
// stored is too large. A trainer runs its user's code, and shares the coordinator with other jobs.
absl::Status CheckBounds(const v1::AttachTrainerRequest& request);

}  // namespace lockstep::coordinator
