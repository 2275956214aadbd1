#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "coordinator/record.pb.h"

namespace lockstep::coordinator {

// A Lifecycle says how far a job has come, and whether it is meant to go on. The Job owns it. It is
// not thread-safe.
//
//     kTraining <----> kSavingResult ----> kAfterLoop
//         ^                                    |
//         +------- the leader was lost --------+
//
// A job can end in any stage. With restart recovery the coordinator cannot see the loop, so the job
// stays in kTraining. Three requests are independent of the stage: a user can cancel or pause the
// job, and the scheduler can suspend it.
class Lifecycle {
 public:
  enum class Stage : uint8_t {
    // The job waits for slots, restores its state, or runs steps.
    kTraining,
    // A trainer has left the loop, and the final checkpoint is still to be committed.
    kSavingResult,
    // The final checkpoint is committed. The trainers run the code after the loop, and exit.
    kAfterLoop,
  };

  explicit Lifecycle(const JobRecord& stored);
  // Writes everything but the outcome, which the Job completes and writes.
  void Save(JobRecord& record) const;

  bool training() const { return stage_ == Stage::kTraining; }
  bool after_loop() const { return stage_ == Stage::kAfterLoop; }
  void MoveTo(Stage next);

  // A cancelled job saves its state, and then ends.
  bool cancelling() const { return cancelling_; }
  void RequestCancel() { cancelling_ = true; }
  bool paused() const { return paused_; }
  void SetPaused(bool paused) { paused_ = paused; }
  // A job is suspended from when it has to give up all its slots until it gets one again.
  bool suspended() const { return suspended_; }
  void SetSuspended(bool suspended) { suspended_ = suspended; }
  // Returns whether the job has a claim to slots.
  bool Competes() const { return !ended() && !cancelling_ && !paused_ && training(); }

  // Decides how the job ends. The caller must decide nothing more, and return to the Job, which
  // then announces the end and dismisses the trainers.
  void End(v1::JobState state);
  void Fail(const std::string& error, const std::string& traceback = "");
  bool ended() const { return outcome_.has_value(); }
  const v1::FinishedEvent& outcome() const { return *outcome_; }

  // Keeps a failure for `lockstep status` to show, whether or not it ends the job.
  void SetLastFailure(v1::Failure failure) { last_failure_ = std::move(failure); }
  const std::optional<v1::Failure>& last_failure() const { return last_failure_; }

 private:
  Stage stage_ = Stage::kTraining;
  bool cancelling_;
  bool paused_;
  bool suspended_;
  std::optional<v1::FinishedEvent> outcome_;
  std::optional<v1::Failure> last_failure_;
};

// `traceback` may be empty, and `time` is in Unix seconds.
v1::Failure MakeFailure(const std::string& cause, const std::string& traceback, double time);

}  // namespace lockstep::coordinator
