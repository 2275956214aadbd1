#include "coordinator/core/job/in_place/failure_handler.h"

#include <algorithm>

#include <absl/strings/str_cat.h>

#include "common/job/job_spec.h"
#include "common/net/protocol.h"

namespace lockstep::coordinator {
namespace {

// The first replacement starts at once. Each further one that fails before it has a rank doubles
// the wait.
absl::Duration RestartDelay(int failed_starts) {
  if (failed_starts <= 1) return absl::ZeroDuration();
  return std::min(absl::Milliseconds(250) * (1U << std::min(failed_starts - 2U, 10U)),
                  absl::Seconds(30));
}

}  // namespace

void FailureHandler::OnRankAssigned(const Trainer& trainer) {
  if (trainer.record.attempt() == attempt_) failed_starts_ = 0;
}

void FailureHandler::OnReportedFailure(Trainer& trainer, absl::Time now) {
  const std::string cause = trainer.DescribeExit({});
  membership_.Exclude(trainer, cause);
  Count(trainer.record.attempt(), cause, trainer.traceback, now);
}

void FailureHandler::OnPermanentFailure(Trainer& trainer, const std::string& cause,
                                        absl::Time now) {
  const auto has_trained = [](const auto& entry) { return entry.second.record.generation() > 0; };
  if (trainer.record.generation() > 0 || std::ranges::none_of(roster_.trainers(), has_trained))
    return lifecycle_.Fail(cause);
  // The others got past this, so the fault lies with the newcomer's node.
  RemoveUnfit(trainer, absl::StrCat(trainer.Name(), " cannot join: ", cause), now);
}

void FailureHandler::OnExitInLoop(Trainer& trainer, const v1::ProcessEnd& end, absl::Time now) {
  // These are copies, because the trainer is about to be erased.
  const std::string cause = trainer.DescribeExit(end);
  const std::string traceback = trainer.TracebackAt(end);
  if (event_log_.progress().failures() == 0) clean_exits_ = 0;
  // One clean exit may be an error that the script has caught. When every member makes one, or a
  // sole member's replacement does too, the script means it and would do so in every attempt.
  if (IsCleanExit(end) && trainer.record.generation() > 0 && !trainer.leaving &&
      ++clean_exits_ >= std::max(2, membership_.generation().world_size())) {
    return lifecycle_.Fail(
        cause + "; every trainer has exited within the loop, so use `break` to stop early",
        traceback);
  }
  RemoveFailed(trainer, cause, now, traceback);
}

void FailureHandler::RemoveFailed(Trainer& trainer, const std::string& cause, absl::Time now,
                                  const std::string& traceback) {
  const int64_t attempt = trainer.record.attempt();
  const bool counted = !trainer.failure.empty() && !lifecycle_.after_loop();
  membership_.Remove(trainer, cause);
  if (!counted) Count(attempt, cause, traceback, now);
}

void FailureHandler::RemoveUnfit(Trainer& trainer, const std::string& cause, absl::Time now) {
  node_filter_.Avoid(trainer.worker, now);
  RemoveFailed(trainer, cause, now);
}

void FailureHandler::Count(int64_t attempt, const std::string& cause, const std::string& traceback,
                           absl::Time now) {
  // A trainer of an earlier attempt may be failing because the first one did.
  if (attempt == attempt_ || event_log_.progress().failures() == 0)
    lifecycle_.SetLastFailure(MakeFailure(cause, traceback, UnixSeconds(now)));
  if (attempt == attempt_) {
    ++attempt_;
    const int failures = event_log_.CountFailure();
    const v1::WorkersSpec& workers = spec_.workers();
    if (failures > (workers.has_max_restarts() ? workers.max_restarts() : kDefaultMaxRestarts)) {
      const std::string count =
          failures == 1 ? ""
                        : absl::StrCat(" (", failures, " attempts in a row did not get past step ",
                                       event_log_.progress().furthest_step(), ")");
      return lifecycle_.Fail(cause + count, traceback);
    }
    place_after_ = now + RestartDelay(std::max(++failed_starts_, failures));
  }
  event_log_.Warn(cause, now, traceback);
}

}  // namespace lockstep::coordinator
