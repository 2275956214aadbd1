#include "coordinator/core/job/in_place/ending.h"

#include <algorithm>
#include <csignal>

namespace lockstep::coordinator {

void Ending::Save(JobRecord& record) const {
  record.set_final_leader(final_leader_.str());
  record.set_script_ended(script_ended_);
  record.set_repeats_ending(repeats_);
}

bool Ending::Advance(const TrainerId& leader, Holdup& holdup, absl::Time now) {
  // A trainer that asks for a rank has found the final checkpoint damaged, so steps are left to do.
  if (repeats_ && roster_.AnyLive([](const Trainer& trainer) { return trainer.halted(); }))
    repeats_ = false;
  if (!lifecycle_.after_loop()) {
    if (const Trainer* holder = FindFinalState()) {
      lifecycle_.MoveTo(Lifecycle::Stage::kSavingResult);
      if (holder->status.has_epoch())
        membership_.AnnounceEpoch(*holder, holder->status.epoch(), now);
      if (checkpointing_.EnsureSaved(*holder, holdup)) LeaveLoop(*holder, leader, now);
    } else if (!roster_.AnyLive([](const Trainer& trainer) {
                 return trainer.record.member() && !trainer.heard();
               })) {
      // Every member has reported since the coordinator started, and none is at the loop's end.
      lifecycle_.MoveTo(Lifecycle::Stage::kTraining);
    }
  }
  if (lifecycle_.after_loop()) AwaitExits(holdup, now);
  return !lifecycle_.training();
}

const Trainer* Ending::FindFinalState() {
  // A trainer that was dropped on its way to the end counts only if no member is left to get there.
  const bool holders_left = membership_.HoldersLeft();
  const std::vector<Trainer*> arrived = roster_.Live([&](const Trainer& trainer) {
    return trainer.at_end() && trainer.holds_state() &&
           (membership_.IsCurrent(trainer) || !holders_left);
  });
  return arrived.empty() ? nullptr : arrived[0];
}

void Ending::LeaveLoop(const Trainer& holder, const TrainerId& leader, absl::Time now) {
  event_log_.ContinueFrom(holder.position(), now);
  lifecycle_.MoveTo(Lifecycle::Stage::kAfterLoop);
  repeats_ = false;
  if (spec_.command().empty()) return;  // The built-in trainer has no code after its loop.
  const Trainer* leading = roster_.Find(leader);
  final_leader_ = leading != nullptr && leading->at_end() ? leading->id : holder.id;
}

void Ending::AwaitExits(Holdup& holdup, absl::Time now) {
  // Only the trainers that have reached the end, or still can, run the code after the loop.
  for (Trainer* trainer : roster_.Live([](const Trainer& trainer) { return trainer.heard(); })) {
    if (!trainer->at_end() && (!trainer->record.member() || trainer->halted()))
      membership_.Remove(*trainer);
  }
  // The leader's worker may yet report a clean exit, so the leader's silence decides nothing.
  roster_.EraseIf([&](const Trainer& trainer) {
    return trainer.id != final_leader_ && (trainer.lost() || !trainer.record.attached());
  });
  holdup.waiting_for = "its trainers to exit";
  if (final_leader_.empty() || script_ended_ || roster_.Find(final_leader_) != nullptr) {
    if (roster_.empty()) lifecycle_.End(v1::JOB_STATE_SUCCEEDED);
    return;
  }

  // The others are not waited for without limit, since they may be waiting for the leader's files.
  leader_lost_at_ = std::min(leader_lost_at_, now);
  if (!roster_.empty() && now < leader_lost_at_ + GraceOf(spec_)) return;
  leader_lost_at_ = absl::InfiniteFuture();
  for (Trainer* trainer : roster_.All()) membership_.Remove(*trainer);
  if (!lifecycle_.cancelling()) {
    event_log_.Warn(
        "the leader was lost before the script's end, so the code after the loop runs again from "
        "the final checkpoint",
        now);
  }
  final_leader_ = {};
  repeats_ = true;
  lifecycle_.MoveTo(Lifecycle::Stage::kTraining);
  membership_.Halt(v1::HALT_NOW);
}

void Ending::OnExit(Trainer& trainer, const v1::ProcessEnd& end, absl::Time now) {
  const bool killed = end.signal() == SIGKILL || end.signal() == SIGTERM;
  const bool leads = trainer.id == final_leader_;
  // This is a copy, because the trainer is about to be erased.
  const std::string traceback = trainer.TracebackAt(end);
  if (!IsCleanExit(end) && !killed && trainer.record.attached()) {
    lifecycle_.Fail(trainer.DescribeExit(end), traceback);
  } else if (leads && killed && !trainer.leaving) {
    // The code after the loop may itself be the cause, as when it runs out of memory.
    failures_.RemoveFailed(trainer, trainer.DescribeExit(end), now, traceback);
  } else {
    if (leads && IsCleanExit(end)) script_ended_ = true;
    membership_.Remove(trainer);
  }
}

}  // namespace lockstep::coordinator
