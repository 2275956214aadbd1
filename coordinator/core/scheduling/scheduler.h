#pragma once

#include <span>

#include <absl/time/time.h>

#include "coordinator/core/job/job.h"

namespace lockstep::coordinator {

// Shares the nodes' slots among `jobs`, which are given oldest first.
//
// Jobs that lack their minimum form the queue. It is ordered by priority, which rises as a job
// waits. In that order each job *claims* its minimum, from the first of these that is enough:
//
//   1. slots that are free;
//   2. slots that are being given up;
//   3. slots that less urgent elastic jobs can do without;
//   4. all the slots of jobs with a lower priority, which are suspended.
//
// If none is enough, nobody is disturbed. The job then claims what is free, so that smaller jobs
// cannot keep it out for ever. What nobody has claimed goes to the jobs that can grow, by priority.
// Growing never takes a slot from anyone, so no two jobs trade one back and forth.
void Schedule(const Nodes& nodes, std::span<Job* const> jobs, absl::Time now);

}  // namespace lockstep::coordinator
