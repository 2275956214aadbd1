#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "coordinator/core/job/node_filter.h"
#include "coordinator/core/job/restart/snapshot_copies.h"

namespace lockstep::coordinator {

// A SnapshotGoal is what a job wants of its snapshots at present.
enum class SnapshotGoal : uint8_t {
  kTrain,
  // The gang is to stop, after a last snapshot.
  kStop,
  // The gang is stopping or gone, and another is to follow soon.
  kRestart,
  // The job is paused or suspended, so the newest snapshot is stored.
  kRest,
  // The job ends unfinished. The newest snapshot is stored, and the workers' memory freed.
  kLeave,
  // The job has succeeded, so all of its snapshots are removed.
  kDiscard,
};

// A SnapshotRound holds what is known about one job's snapshots at one moment, and the orders that
// are being drawn up from that. The orders start out empty in each round.
struct SnapshotRound {
  // Returns null for a worker that has not reported, or cannot be reached.
  const v1::SnapshotReport* ReportOf(const WorkerId& worker) const;
  // Returns whether the worker can be reached, and is not being drained.
  bool Stays(const WorkerId& worker) const;
  // Returns the workers with a shard of `snapshot` that no other node is going to keep.
  std::set<WorkerId> SoleHolders(const v1::Snapshot& snapshot) const;
  // Returns the folder in which `snapshot` is stored, or would be.
  std::string PathOf(const v1::Snapshot& snapshot) const;

  // Without a `source`, the worker reads the shard from the checkpoint folder.
  void OrderFetch(const WorkerId& worker, const v1::Snapshot& snapshot, int rank,
                  const std::optional<WorkerId>& source);
  // Orders each shard onto a second node that stays. Returns whether that is done, or cannot be.
  bool Mirror(const v1::Snapshot& snapshot);
  // Returns the workers that are to keep copies. Each is the neighbour of the one before it.
  std::vector<WorkerId> Ring() const;

  SnapshotGoal goal;
  absl::Time now;
  const Nodes& nodes;
  const NodeFilter& node_filter;
  const std::map<WorkerId, v1::SnapshotReport>& reports;
  // These are the workers of the newest gang, by rank.
  const std::vector<WorkerId>& owners;
  // This is the folder of the job's series.
  const std::string& folder;
  SnapshotCopies copies;
  // A worker that has snapshots may be about to attach, or to come back.
  bool awaits_workers = false;
  std::map<WorkerId, v1::SnapshotOrders> orders;
};

}  // namespace lockstep::coordinator
