#include "coordinator/core/job/in_place/checkpointing.h"

#include <absl/strings/str_cat.h>

#include "coordinator/core/job/in_place/drift.h"

namespace lockstep::coordinator {

bool Checkpointing::EnsureSaved(const Trainer& holder, Holdup& holdup) {
  if (ledger_.IsSettled(holder.position())) return true;
  const Trainer* owner = roster_.Find(ledger_.owner());
  if (owner == nullptr || owner->lost() || !CanSaveStateOf(*owner, holder))
    ledger_.SetOwner(holder.id);
  save_at_ = holder.position();
  NoteWait(holder.position(), holdup);
  return false;
}

bool Checkpointing::CanSaveStateOf(const Trainer& owner, const Trainer& holder) const {
  if (!holder.at_end() || owner.at_end()) return owner.HoldsStateOf(holder);
  // At the loop's end the owner is waited for, so that the job keeps its leader. But an owner that
  // stalls short of the end, as after a `break` on others only, would never hold the final state.
  return membership_.IsCurrent(owner) && !owner.halted() && !IsStalled(owner);
}

// The owner makes such a save without being told, provided that its program has made that call too.
void Checkpointing::ServeSaveCalls(Holdup& holdup) {
  const std::vector<Trainer*> waiting = roster_.Live([](const Trainer& trainer) {
    return trainer.record.member() && trainer.status.awaits_save();
  });
  if (waiting.empty()) return;
  const Trainer* owner = roster_.Find(ledger_.owner());
  if (owner == nullptr || (!owner->status.awaits_save() && IsStalled(*owner)))
    ledger_.SetOwner(waiting[0]->id);
  NoteWait(waiting[0]->position(), holdup);
}

void Checkpointing::NoteWait(const v1::Position& position, Holdup& holdup) const {
  holdup.waiting_for = absl::StrCat("the checkpoint of step ", position.step());
  if (!ledger_.error().empty()) absl::StrAppend(&holdup.waiting_for, ": ", ledger_.error());
}

void Checkpointing::UpdateLedger(absl::Time now) {
  const Trainer* owner = roster_.Find(ledger_.owner());
  if (owner == nullptr) return;
  // The ledger learns of a written checkpoint only once the members have compared its state, so a
  // state that has drifted never becomes a checkpoint.
  v1::CheckpointStatus done = owner->status.checkpoints();
  if (LeaseId(done.written().lease()) == ledger_.lease() && done.write_error().empty() &&
      (AwaitsTrackers(*owner, now) ||
       !IsCompared(done.written().position(), *owner, roster_.Members(), stall_after_))) {
    done.clear_written();
  }
  ledger_.OnOwnerStatus(done, owner->record.node(), now);
}

// A job that resumes from the checkpoint will not have this job's events, so this is their last
// chance to reach the trackers.
bool Checkpointing::AwaitsTrackers(const Trainer& owner, absl::Time now) {
  if (!owner.status.has_tracked_seq() || ledger_.lease().empty()) return false;
  const ProgressRecord& progress = event_log_.progress();
  TrackerWait& wait = tracker_wait_;
  // Trackers that have missed a deadline hold up no checkpoint until they have caught up.
  if (wait.timed_out && progress.tracked_seq() < wait.seq) {
    if (wait.lease != ledger_.lease()) wait = {ledger_.lease(), progress.last_seq(), now, true};
    return false;
  }
  if (wait.lease != ledger_.lease())
    wait = {ledger_.lease(), progress.last_seq(), now + tracker_patience_};
  if (progress.tracked_seq() >= wait.seq) return false;
  if (now < wait.deadline) return true;
  wait.timed_out = true;
  event_log_.WarnOnce(
      absl::StrCat("an experiment tracker is over ", absl::FormatDuration(tracker_patience_),
                   " behind, so checkpoints no longer wait for it; if the job stops before the "
                   "tracker has caught up, the tracker will lack those steps"),
      now);
  return false;
}

void Checkpointing::ReplaceFailingOwner() {
  const Trainer* owner = roster_.Find(ledger_.owner());
  if (!ledger_.TakeFailure() || owner == nullptr) return;
  ledger_.HandOver(roster_.Live([&](const Trainer& trainer) {
    return &trainer != owner && trainer.record.member() && membership_.IsCurrent(trainer) &&
           (!owner->at_rest() || trainer.HoldsStateOf(*owner));
  }));
}

}  // namespace lockstep::coordinator
