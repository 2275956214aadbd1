#pragma once

#include <optional>

#include <absl/time/time.h>

#include "coordinator/core/job/in_place/checkpoint_ledger.h"
#include "coordinator/core/job/in_place/holdup.h"
#include "coordinator/core/job/in_place/membership.h"
#include "coordinator/core/job/roster.h"
#include "coordinator/core/timeouts.h"

namespace lockstep::coordinator {

// Checkpointing gets a job's state saved. It picks a trainer that can write the checkpoint which
// the job is waiting for, and passes that trainer's reports on to the CheckpointLedger.
// InPlaceRecovery owns it. It is not thread-safe.
class Checkpointing {
 public:
  // The references must outlive this object.
  Checkpointing(const Timeouts& timeouts, Roster& roster, EventLog& event_log,
                const Membership& membership, CheckpointLedger& ledger)
      : stall_after_(timeouts.heartbeat),
        tracker_patience_(timeouts.trackers),
        roster_(roster),
        event_log_(event_log),
        membership_(membership),
        ledger_(ledger) {}

  // Returns the position that EnsureSaved() has asked for in this round, if any.
  const std::optional<v1::Position>& save_at() const { return save_at_; }
  void BeginRound() { save_at_.reset(); }
  // Returns whether the holder's state is saved. Until it is, call this in every round.
  bool EnsureSaved(const Trainer& holder, Holdup& holdup);
  // Serves the members whose program has called `save`.
  void ServeSaveCalls(Holdup& holdup);

  // Tells the ledger what the owner has done, and has it grant the owner a lease.
  void UpdateLedger(absl::Time now);
  // Lets another member write the checkpoints if the owner's saves keep failing.
  void ReplaceFailingOwner();

 private:
  bool IsStalled(const Trainer& trainer) const {
    return trainer.hang_detector.HasWaitedFor(stall_after_);
  }
  bool CanSaveStateOf(const Trainer& owner, const Trainer& holder) const;
  void NoteWait(const v1::Position& position, Holdup& holdup) const;
  // Returns whether the checkpoint that the owner has written has to wait for its trackers.
  bool AwaitsTrackers(const Trainer& owner, absl::Time now);

  // No message takes this long, so a trainer that has waited for longer is stalled.
  const absl::Duration stall_after_;
  const absl::Duration tracker_patience_;
  Roster& roster_;
  EventLog& event_log_;
  const Membership& membership_;
  CheckpointLedger& ledger_;
  std::optional<v1::Position> save_at_;

  // The checkpoint under `lease` waits until `deadline` for the events up to `seq`.
  struct TrackerWait {
    LeaseId lease;
    int64_t seq = 0;
    absl::Time deadline;
    bool timed_out = false;
  };
  TrackerWait tracker_wait_;
};

}  // namespace lockstep::coordinator
