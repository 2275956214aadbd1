// The *ending* is a command's code after its loop, where the leader writes the model or uploads it.
//
// A job only succeeds once a leader has run the ending to a clean exit. No other trainer can take
// over from one that is lost there, as each may have passed its own test for being the leader. So
// one new trainer restores the final checkpoint, which makes it skip the loop, and leads.

#include <algorithm>
#include <csignal>

#include "coordinator/core/job/job.h"

namespace lockstep::coordinator {

void Job::BeginEnding(const Trainer& holder) {
  record_.set_loop_finished(true);
  record_.clear_repeats_ending();
  if (record_.spec().command().empty()) return;
  const Trainer* leader = Find(Leader());
  const bool arrived = leader != nullptr && leader->status.phase() == v1::PHASE_AT_END;
  record_.set_final_leader(arrived ? leader->id.str() : holder.id.str());
}

void Job::OnExitInEnding(Trainer& trainer, const v1::ProcessEnd& end, const std::string& traceback,
                         absl::Time now) {
  const bool clean = end.exit_code() == 0 && end.signal() == 0;
  const bool killed = end.signal() == SIGKILL || end.signal() == SIGTERM;
  const bool leads = trainer.id.str() == record_.final_leader();
  if (!clean && !killed && trainer.record.attached()) {
    Finish(v1::JOB_STATE_FAILED, trainer.DescribeExit(end), now, traceback);
  } else if (leads && killed && !trainer.leaving) {
    // The ending itself may be the cause, as when it runs out of memory.
    RemoveFailed(trainer, trainer.DescribeExit(end), now, traceback);
  } else {
    if (leads && clean) record_.set_script_ended(true);
    Remove(trainer, "");
  }
}

bool Job::WatchEnding(absl::Time now) {
  const std::string& leader = record_.final_leader();
  // The leader's worker may yet report a clean exit, so its silence alone decides nothing.
  std::erase_if(trainers_, [&](const auto& entry) {
    return entry.first.str() != leader && (entry.second.lost() || !entry.second.record.attached());
  });
  waiting_for_ = "its trainers to exit";
  if (leader.empty() || record_.script_ended() || trainers_.contains(TrainerId(leader))) {
    if (trainers_.empty()) Finish(v1::JOB_STATE_SUCCEEDED, "", now);
    return true;
  }

  // The others are not waited for without limit, since they may be waiting for the leader's files.
  leader_lost_at_ = std::min(leader_lost_at_, now);
  if (!trainers_.empty() && now < leader_lost_at_ + GraceOf(record_.spec())) return true;
  leader_lost_at_ = absl::InfiniteFuture();
  while (!trainers_.empty()) Remove(trainers_.begin()->second, "");
  if (!record_.stopping()) {
    event_log_.Warn(
        "the leader was lost before the script's end, so the code after the loop runs again from "
        "the final checkpoint",
        now);
  }
  record_.clear_final_leader();
  record_.clear_loop_finished();
  record_.clear_ending();
  record_.set_repeats_ending(true);
  Halt(v1::HALT_NOW, "");
  return false;
}

}  // namespace lockstep::coordinator
