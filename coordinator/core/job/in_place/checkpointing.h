#pragma once

#include <optional>

#include <absl/time/time.h>

#include "coordinator/core/job/in_place/checkpoint_ledger.h"
#include "coordinator/core/job/in_place/holdup.h"
#include "coordinator/core/job/in_place/membership.h"
#include "coordinator/core/job/roster.h"

namespace lockstep::coordinator {

// Checkpointing gets a job's state saved. It picks a trainer that can write the checkpoint which
// the job is waiting for, and passes that trainer's reports on to the CheckpointLedger.
// InPlaceRecovery owns it. It is not thread-safe.
class Checkpointing {
 public:
  // No message takes as long as `stall_after`, so a trainer that has waited for longer is stalled.
  // The references must outlive this object.
  Checkpointing(absl::Duration stall_after, Roster& roster, const Membership& membership,
                CheckpointLedger& ledger)
      : stall_after_(stall_after), roster_(roster), membership_(membership), ledger_(ledger) {}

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

  const absl::Duration stall_after_;
  Roster& roster_;
  const Membership& membership_;
  CheckpointLedger& ledger_;
  std::optional<v1::Position> save_at_;
};

}  // namespace lockstep::coordinator
