#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include <absl/time/time.h>

#include "coordinator/core/job/job.h"

namespace lockstep::coordinator {

// Has `jobs` give up as little as will leave `needed` slots for `winner`, and returns those that
// do. Shrinking comes before suspending, and of the jobs the least urgent and newest comes first.
// If no choice is enough, it changes nothing and returns nothing.
//
// `vacant` has an entry for each worker that suits the winner: the slots that it can count on
// there.
std::optional<std::vector<Job*>> Preempt(const Job& winner, int needed,
                                         std::map<WorkerId, int> vacant, std::span<Job* const> jobs,
                                         absl::Time now);

}  // namespace lockstep::coordinator
