#pragma once

#include <cstdint>
#include <string>

#include <absl/status/statusor.h>

#include "common/job/changes.h"
#include "common/job/fingerprint.h"

// Decides in which settings a job may differ from the checkpoint that it resumes from.
namespace lockstep::engine {

// Returns the settings in which `job` differs from `saved`, the fingerprint of the checkpoint of
// `step` at `place`. Any difference is an error unless changes are `allowed`, and one that the
// checkpoint's state would not fit is an error even then.
absl::StatusOr<Changes> CompareSettings(JobFingerprint job, JobFingerprint saved, bool allowed,
                                        int64_t step, const std::string& place);

// Returns whether the changes give an epoch other samples, or put them in another order.
bool ChangesOrder(const Changes& changes);

}  // namespace lockstep::engine
