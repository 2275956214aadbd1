#pragma once

#include <cstdint>

#include <absl/status/status.h>

#include "coordinator/core/job/event_log.h"
#include "coordinator/core/job/restart/snapshot_round.h"
#include "coordinator/record.pb.h"

namespace lockstep::coordinator {

// Finds the newest whole snapshot for gang number `gang`, and orders each shard to its rank's
// worker. Sets `record.resumed` once they are all there, or once it is certain that there is no
// snapshot. An error means that the job must end.
absl::Status PlanResume(int64_t gang, SnapshotRecord& record, SnapshotRound& round,
                        EventLog& event_log);

}  // namespace lockstep::coordinator
