#pragma once

#include "coordinator/core/job/in_place/job_size.h"
#include "coordinator/core/job/in_place/membership.h"
#include "coordinator/core/job/lifecycle.h"
#include "coordinator/core/job/roster.h"
#include "coordinator/core/node.h"

namespace lockstep::coordinator {

// Makes the planned changes to a job: drains, preemptions and changes of its size. It marks as
// leaving the trainers that must give up their slots, and those beyond the first `places`. Members
// leave at a step's boundary, so their generation is halted. Others are removed at once, unless
// they may have the last copy of the state.
void ChooseLeavers(const Nodes& nodes, const JobSize& size, int places, const Lifecycle& lifecycle,
                   Roster& roster, Membership& membership);

}  // namespace lockstep::coordinator
