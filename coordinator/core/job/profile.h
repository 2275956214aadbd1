#pragma once

#include "coordinator/core/job/roster.h"
#include "lockstep/v1/job_service.pb.h"

// These functions collect the members' timelines for `lockstep profile`.
namespace lockstep::coordinator {

// Has each member's orders ask for its timeline. Returns false if the job has no members.
bool RequestTimelines(Roster& roster);
// Keeps the trainer's timeline, if the trainer was asked for one.
void OnTimeline(Roster& roster, Trainer& trainer, const v1::Timeline& timeline);
bool AwaitsTimelines(const Roster& roster);
// Returns the members by rank, with the timelines that have come so far.
v1::ProfileJobResponse CollectTimelines(const Roster& roster);

}  // namespace lockstep::coordinator
