#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <absl/time/time.h>

#include "coordinator/core/job/event_log.h"
#include "coordinator/core/job/node_filter.h"
#include "coordinator/core/job/restart/snapshot_copies.h"
#include "coordinator/core/job/roster.h"
#include "coordinator/record.pb.h"

namespace lockstep::coordinator {

// A SnapshotLedger decides when a torchrun script may take a snapshot, where the copies go, and
// which snapshot a new gang resumes from. snapshot.proto describes the protocol.
//
// A snapshot becomes the *newest* once it is whole and mirrored, and only then is the one before it
// dropped. The next invitation waits for that, so a worker never holds more than two snapshots.
//
// RestartRecovery owns the ledger. It is not thread-safe.
class SnapshotLedger {
 public:
  // A Goal is what the job wants of its snapshots at present.
  enum class Goal : uint8_t {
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

  // The ledger keeps its stored state in `job`. The references must outlive it.
  SnapshotLedger(JobRecord& job, Roster& roster, const NodeFilter& node_filter,
                 EventLog& event_log);

  // Returns the size that the job must keep, or 0 if it has no snapshots.
  int world_size() const { return record_.world_size(); }
  bool active() const { return world_size() > 0; }
  // Returns whether rank 0 has reached the point from which it can take snapshots.
  bool training() const;
  // Returns whether the goal of the last Advance() is reached, or cannot be. This applies to kStop,
  // kLeave and kDiscard.
  bool done() const { return done_; }
  // Returns why the job must end, or an empty string.
  const std::string& refusal() const { return refusal_; }

  void OnReport(const WorkerId& worker, const v1::SnapshotReport& report);
  // Call this once a new gang is on the roster.
  void OnGangStarted();
  void Advance(Goal goal, const Nodes& nodes, absl::Time now);

  const std::map<WorkerId, v1::SnapshotOrders>& orders() const { return orders_; }
  // Returns whether orders() may have changed since the last call.
  bool TakeNewOrders() { return std::exchange(new_orders_, false); }
  void CompleteStatus(v1::JobStatus& status, absl::Time now) const;

 private:
  // A Round holds what one call of Advance() knows, and the orders that it is drawing up.
  struct Round {
    Goal goal;
    const Nodes& nodes;
    absl::Time now;
    SnapshotCopies copies;
    std::map<WorkerId, v1::SnapshotOrders> orders;
  };

  // Returns what the gang's processes say, by rank. It leaves out those that have said nothing.
  std::map<int, const v1::ScriptStatus*> Scripts() const;
  void PassOnMessages(absl::Time now);
  void Activate(absl::Time now);

  void PlanResume(Round& round);
  // Returns whether `best` is known to be the best that the gang can get.
  bool HasLookedEverywhere(const std::optional<v1::Snapshot>& best, Round& round) const;
  // Returns whether each rank's worker has its shard already.
  bool DeliverShards(const v1::Snapshot& snapshot, Round& round);
  void AnnounceResume(absl::Time now);

  void PlanInvitation(Round& round);
  // Returns whether each shard is on two nodes that stay, as far as that can be had.
  bool Mirror(const v1::Snapshot& snapshot, Round& round) const;
  // Returns the workers that are to keep copies, in the order in which they are each other's
  // neighbours.
  std::vector<WorkerId> Ring(const Round& round) const;
  void Adopt(const v1::Snapshot& snapshot, const Round& round);
  void NoteHolders(const Round& round);

  void PlanStore(Round& round);
  bool IsStoreDue(const Round& round) const;
  void PlanRemovals(Round& round) const;
  // Returns the workers with a shard of the newest snapshot that no other node is going to keep.
  std::set<WorkerId> SoleHolders(const Round& round) const;
  bool IsDone(const Round& round) const;

  void OrderFetch(const WorkerId& worker, const v1::Snapshot& snapshot, int rank,
                  const std::optional<WorkerId>& source, Round& round) const;
  void Publish(Round& round);
  std::string PathOf(const v1::Snapshot& snapshot) const;

  const JobRecord& job_;
  SnapshotRecord& record_;
  Roster& roster_;
  const NodeFilter& node_filter_;
  EventLog& event_log_;
  const std::string series_;

  // The fields below are not stored. The workers repeat their reports to a new coordinator.
  std::map<WorkerId, v1::SnapshotReport> reports_;
  std::map<WorkerId, v1::SnapshotOrders> orders_;
  bool new_orders_ = false;
  // These are the workers of the newest gang, by rank.
  std::vector<WorkerId> owners_;
  std::optional<v1::Invitation> invitation_;
  int64_t last_id_ = 0;
  // This is the id of the gang's last snapshot, once that is the newest.
  int64_t stopped_at_ = 0;
  // This snapshot is being written to the checkpoint folder.
  std::optional<v1::Snapshot> storing_;
  // This is the id of the last snapshot that was written, or that could not be.
  int64_t store_tried_ = 0;
  absl::Time store_began_ = absl::InfinitePast();
  absl::Time store_ended_ = absl::InfinitePast();
  // This holds the cost, the size and the nodes of the newest snapshot.
  v1::SnapshotEvent newest_;
  std::string refusal_;
  bool done_ = false;
};

}  // namespace lockstep::coordinator
