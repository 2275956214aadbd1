#pragma once

#include <absl/time/time.h>

#include "coordinator/core/job/event_log.h"
#include "coordinator/core/job/in_place/checkpointing.h"
#include "coordinator/core/job/in_place/failure_handler.h"
#include "coordinator/core/job/in_place/holdup.h"
#include "coordinator/core/job/in_place/membership.h"
#include "coordinator/core/job/lifecycle.h"
#include "coordinator/core/job/roster.h"

namespace lockstep::coordinator {

// Ending takes a job from the end of its loop to its success. It has the final state saved, and
// then sees the trainers through the code after the loop, where the leader writes the model or
// uploads it.
//
// A command succeeds only once a leader has run that code to a clean exit. No other trainer can
// take over from a leader that is lost there, because each may have passed its own test for being
// the leader. So one new trainer restores the final checkpoint, which makes it skip the loop, and
// leads.
//
// InPlaceRecovery owns this object. It is not thread-safe.
class Ending {
 public:
  // The spec in `stored` and the other references must outlive this object.
  Ending(const JobRecord& stored, Lifecycle& lifecycle, Roster& roster, EventLog& event_log,
         Membership& membership, FailureHandler& failures, Checkpointing& checkpointing)
      : spec_(stored.spec()),
        lifecycle_(lifecycle),
        roster_(roster),
        event_log_(event_log),
        membership_(membership),
        failures_(failures),
        checkpointing_(checkpointing),
        final_leader_(stored.final_leader()),
        script_ended_(stored.script_ended()),
        repeats_(stored.repeats_ending()) {}
  void Save(JobRecord& record) const;

  // Returns the trainer that leads in a command's code after the loop, or an empty id.
  const TrainerId& final_leader() const { return final_leader_; }
  // Returns whether the job wants one trainer to run the code after the loop again.
  bool repeats() const { return repeats_; }

  // Moves the job through its stages, and may end it. `leader` has led so far. Returns whether the
  // job has left its loop, after which no generation begins.
  bool Advance(const TrainerId& leader, Holdup& holdup, absl::Time now);
  // Takes a trainer's exit in the code after the loop. It may end the job.
  void OnExit(Trainer& trainer, const v1::ProcessEnd& end, absl::Time now);

 private:
  // Returns a trainer that has left its loop with the job's final state, or null.
  const Trainer* FindFinalState();
  void LeaveLoop(const Trainer& holder, const TrainerId& leader, absl::Time now);
  void AwaitExits(Holdup& holdup, absl::Time now);

  const v1::JobSpec& spec_;
  Lifecycle& lifecycle_;
  Roster& roster_;
  EventLog& event_log_;
  Membership& membership_;
  FailureHandler& failures_;
  Checkpointing& checkpointing_;

  TrainerId final_leader_;
  // The final leader has exited cleanly.
  bool script_ended_;
  bool repeats_;
  // This is not stored.
  absl::Time leader_lost_at_ = absl::InfiniteFuture();
};

}  // namespace lockstep::coordinator
