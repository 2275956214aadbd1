#include "coordinator/core/job/hang_detector.h"

#include <algorithm>

#include <absl/strings/str_cat.h>

namespace lockstep::coordinator {

void HangDetector::OnHeartbeat(const v1::Pulse& heartbeat, bool undisturbed, absl::Time now) {
  if (heartbeat.beats() < heartbeat_.beats()) return;  // A newer one has overtaken it.
  if (heartbeat.beats() > heartbeat_.beats() || heartbeat.beats() == 0) {
    if (undisturbed && in_step() && !heartbeat_.has_long_task()) {
      // A first step is much slower than the rest, but not so much that it says nothing about them.
      absl::Duration& learnt = in_collective() ? learnt_for_waits_ : learnt_for_work_;
      learnt = std::max(learnt, standstill() * (heartbeat_.warm() ? kLeniency : 2));
    }
    advanced_at_ = now;
  }
  heartbeat_ = heartbeat;
  heard_at_ = now;
  if (undisturbed) undisturbed_at_ = now;
}

absl::Duration HangDetector::ignoring_halt() const {
  return in_collective() ? heard_at_ - std::max(advanced_at_, undisturbed_at_)
                         : absl::ZeroDuration();
}

bool HangDetector::in_step() const {
  return heartbeat_.activity() >= v1::ACTIVITY_LOADING &&
         heartbeat_.activity() <= v1::ACTIVITY_STEP_BODY;
}

bool HangDetector::in_collective() const {
  return heartbeat_.activity() == v1::ACTIVITY_REDUCING || forming() ||
         heartbeat_.activity() == v1::ACTIVITY_TRANSFERRING;
}

absl::Duration HangDetector::Allowance(absl::Duration timeout) const {
  const bool usually_quick = in_step() ? heartbeat_.warm() : in_collective();
  return std::max(timeout * (usually_quick ? 1 : kLeniency),
                  in_collective() ? learnt_for_waits_ : learnt_for_work_);
}

bool HangDetector::Overdue(absl::Duration timeout, bool someone_waits) const {
  if (!heartbeat_.has_long_task()) {
    return standstill() > Allowance(timeout) * (someone_waits ? 1 : kLeniency);
  }
  return heartbeat_.long_task_timeout() > 0 &&
         standstill() > absl::Seconds(heartbeat_.long_task_timeout());
}

bool HangDetector::in_unmarked_code() const {
  return !heartbeat_.has_long_task() && (heartbeat_.activity() == v1::ACTIVITY_STEP_BODY ||
                                         heartbeat_.activity() == v1::ACTIVITY_USER_CODE);
}

std::string HangDetector::activity() const {
  if (heartbeat_.has_long_task() && !waiting()) {
    return absl::StrCat("the long task '", heartbeat_.long_task(), "'");
  }
  switch (heartbeat_.activity()) {
    case v1::ACTIVITY_LOADING:
      return "the loading of its data";
    case v1::ACTIVITY_FORWARD:
      return "the forward pass";
    case v1::ACTIVITY_BACKWARD:
      return "the backward pass";
    case v1::ACTIVITY_REDUCING:
      return "the all-reduce";
    case v1::ACTIVITY_STEP_BODY:
      return "the step's body";
    case v1::ACTIVITY_EVALUATING:
      return "an evaluation";
    case v1::ACTIVITY_COPYING:
      return "the copying of its state";
    case v1::ACTIVITY_COMPARING:
      return "the hashing of its state";
    case v1::ACTIVITY_FORMING:
      return "the forming of the group";
    case v1::ACTIVITY_TRANSFERRING:
      return "the state transfer";
    case v1::ACTIVITY_WAITING:
      return "a wait for orders";
    default:
      return "the code outside its steps";
  }
}

}  // namespace lockstep::coordinator
