#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/time/time.h>

#include "coordinator/core/job/event_log.h"
#include "coordinator/core/job/restart/snapshot_round.h"
#include "coordinator/core/job/restart/snapshot_storing.h"
#include "coordinator/core/job/roster.h"

namespace lockstep::coordinator {

// A SnapshotLedger decides when a torchrun script may take a snapshot, and which ones the workers
// keep. It draws up their orders, with PlanResume() and SnapshotStoring. snapshot.proto describes
// the protocol.
//
// A snapshot becomes the *newest* once it is whole and mirrored, and only then is the one before it
// dropped. The next invitation waits for that, so a worker never holds more than two snapshots.
//
// RestartRecovery owns the ledger. It is not thread-safe.
class SnapshotLedger {
 public:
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
  bool storing() const { return storing_.writing(); }
  // Returns why the job must end, or an empty string.
  const std::string& refusal() const { return refusal_; }

  void OnReport(const WorkerId& worker, const v1::SnapshotReport& report) {
    reports_[worker] = report;
  }
  // Call this once a new gang is on the roster.
  void OnGangStarted();
  void Advance(SnapshotGoal goal, const Nodes& nodes, absl::Time now);

  const std::map<WorkerId, v1::SnapshotOrders>& orders() const { return orders_; }
  // Returns whether orders() may have changed since the last call.
  bool TakeNewOrders() { return std::exchange(new_orders_, false); }
  void CompleteStatus(v1::JobStatus& status, absl::Time now) const;

 private:
  // Returns what the gang's processes say, by rank. It leaves out those that have said nothing.
  std::map<int, const v1::ScriptStatus*> Scripts() const;
  void PassOnMessages(absl::Time now);
  void GiveUpIfUndelivered(const SnapshotRound& round);
  void AnnounceResume(const SnapshotRound& round);
  // Makes the invited snapshot the newest, once it is whole and mirrored. Returns whether it is
  // whole.
  bool AdoptIfReady(SnapshotRound& round);
  void PlanInvitation(const SnapshotRound& round);
  void OrderDrops(SnapshotRound& round) const;
  void NoteHolders(const SnapshotRound& round);
  bool IsDone(const SnapshotRound& round) const;
  void Publish(SnapshotRound& round);

  const JobRecord& job_;
  SnapshotRecord& record_;
  Roster& roster_;
  const NodeFilter& node_filter_;
  EventLog& event_log_;
  const std::string series_;
  const std::string folder_;
  SnapshotStoring storing_;

  // The fields below are not stored. The workers repeat their reports to a new coordinator.
  std::map<WorkerId, v1::SnapshotReport> reports_;
  std::map<WorkerId, v1::SnapshotOrders> orders_;
  bool new_orders_ = false;
  std::vector<WorkerId> owners_;
  std::optional<v1::Invitation> invitation_;
  // By this time, all workers with snapshots have attached to this coordinator.
  std::optional<absl::Time> heard_all_at_;
  absl::Time undelivered_since_ = absl::InfiniteFuture();
  int64_t last_id_ = 0;
  // The gang's last snapshot is the newest. Its invitation stands, so that the ranks wait.
  bool has_last_ = false;
  // This describes the newest snapshot.
  v1::SnapshotEvent newest_;
  std::string refusal_;
  bool done_ = false;
};

}  // namespace lockstep::coordinator
