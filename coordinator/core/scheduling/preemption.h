#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include <absl/time/time.h>

#include "coordinator/core/job/job.h"

namespace lockstep::coordinator {

// Makes `jobs` give up as little as will leave `needed` slots for `winner`, and returns the jobs
// that give something up. Shrinking comes before suspending, and the least urgent and newest job
// comes first. If no choice is enough, this changes nothing and returns nothing.
//
// `vacant` has an entry for each worker that suits the winner, with the number of slots that the
// winner can already count on there.
std::optional<std::vector<Job*>> Preempt(const Job& winner, int needed,
                                         std::map<WorkerId, int> vacant, std::span<Job* const> jobs,
                                         absl::Time now);

}  // namespace lockstep::coordinator
