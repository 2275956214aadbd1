#include "coordinator/core/job/lifecycle.h"

#include <absl/log/check.h>

namespace lockstep::coordinator {

Lifecycle::Lifecycle(const JobRecord& stored)
    : cancelling_(stored.stopping()), paused_(stored.paused()), suspended_(stored.suspended()) {
  if (stored.ending()) stage_ = Stage::kSavingResult;
  if (stored.loop_finished()) stage_ = Stage::kAfterLoop;
  if (stored.has_outcome()) outcome_ = stored.outcome();
  if (stored.has_last_failure()) last_failure_ = stored.last_failure();
}

void Lifecycle::Save(JobRecord& record) const {
  record.set_ending(!training());
  record.set_loop_finished(after_loop());
  record.set_stopping(cancelling_);
  record.set_paused(paused_);
  record.set_suspended(suspended_);
  if (last_failure_) *record.mutable_last_failure() = *last_failure_;
}

void Lifecycle::MoveTo(Stage next) {
  CHECK(!ended());
  CHECK(next != Stage::kAfterLoop || stage_ == Stage::kSavingResult)
      << "a loop ends only once its result is saved";
  CHECK(next != Stage::kSavingResult || !after_loop());
  stage_ = next;
}

void Lifecycle::End(v1::JobState state) {
  CHECK(!ended()) << "a job ends only once";
  outcome_.emplace().set_state(state);
}

void Lifecycle::Fail(const std::string& error, const std::string& traceback) {
  End(v1::JOB_STATE_FAILED);
  if (!error.empty()) outcome_->set_error(error);
  if (!traceback.empty()) outcome_->set_traceback(traceback);
}

v1::Failure MakeFailure(const std::string& cause, const std::string& traceback, double time) {
  v1::Failure failure;
  failure.set_cause(cause);
  if (!traceback.empty()) failure.set_traceback(traceback);
  failure.set_time(time);
  return failure;
}

}  // namespace lockstep::coordinator
