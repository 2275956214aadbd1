#pragma once

#include <span>

#include <absl/time/time.h>

#include "coordinator/core/job/job.h"

namespace lockstep::coordinator {

// Shares the nodes' slots among `jobs`, which are given oldest first.
//
// Jobs that lack their minimum form the queue, by priority, which rises as they wait. In that order
// each *claims* its minimum: of the free slots; else of those that are being given up; else by
// shrinking less urgent elastic jobs, and only then by suspending jobs of a lower priority. Nobody
// is disturbed unless that is enough. A job that still has too few claims what is free, so that
// smaller ones cannot keep it out for ever. What nobody has claimed then goes to the jobs that can
// grow, by priority. Growing never takes a slot from anyone, so no two jobs trade one back and
// forth.
void Schedule(const Nodes& nodes, std::span<Job* const> jobs, absl::Time now);

}  // namespace lockstep::coordinator
