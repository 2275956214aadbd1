#pragma once

#include <cstdint>
#include <string>

#include <absl/time/time.h>

#include "coordinator/core/job/event_log.h"
#include "coordinator/core/job/in_place/membership.h"
#include "coordinator/core/job/lifecycle.h"
#include "coordinator/core/job/node_filter.h"
#include "coordinator/core/job/roster.h"

namespace lockstep::coordinator {

// A FailureHandler decides what a trainer's failure costs: it delays the replacement, and fails the
// job once `workers.max_restarts` is used up. Each trainer belongs to the *attempt* in which it was
// placed. The first failure ends that attempt, so trainers that fail together count once.
//
// Any of the methods that take a failure may end the job. InPlaceRecovery owns the handler. It is
// not thread-safe.
class FailureHandler {
 public:
  // The spec in `stored` and the other references must outlive the handler.
  FailureHandler(const JobRecord& stored, Lifecycle& lifecycle, const Roster& roster,
                 NodeFilter& node_filter, EventLog& event_log, Membership& membership)
      : spec_(stored.spec()),
        lifecycle_(lifecycle),
        roster_(roster),
        node_filter_(node_filter),
        event_log_(event_log),
        membership_(membership),
        attempt_(stored.attempt()) {}
  void Save(JobRecord& record) const { record.set_attempt(attempt_); }

  int64_t attempt() const { return attempt_; }
  // No trainer is to be placed before this time.
  absl::Time place_after() const { return place_after_; }
  // Returns whether an attempt has failed since a replacement last got a rank.
  bool failed_lately() const { return failed_starts_ > 0; }
  void OnRankAssigned(const Trainer& trainer);

  // Counts the failure that a trainer has reported. The trainer is left to exit by itself, so that
  // it can still print what it has to say.
  void OnReportedFailure(Trainer& trainer, absl::Time now);
  void OnPermanentFailure(Trainer& trainer, const std::string& cause, absl::Time now);
  // Takes any exit before the loop's end as a failure, even one with status 0.
  void OnExitInLoop(Trainer& trainer, const v1::ProcessEnd& end, absl::Time now);
  // Removes the trainer, and counts its failure unless it has reported that already.
  void RemoveFailed(Trainer& trainer, const std::string& cause, absl::Time now,
                    const std::string& traceback = "");
  // Does the same, and keeps the job off the trainer's node for a while.
  void RemoveUnfit(Trainer& trainer, const std::string& cause, absl::Time now);

 private:
  void Count(int64_t attempt, const std::string& cause, const std::string& traceback,
             absl::Time now);

  const v1::JobSpec& spec_;
  Lifecycle& lifecycle_;
  const Roster& roster_;
  NodeFilter& node_filter_;
  EventLog& event_log_;
  Membership& membership_;

  int64_t attempt_;
  // The fields below are not stored.
  absl::Time place_after_ = absl::InfinitePast();
  int failed_starts_ = 0;
  // This many trainers have exited with status 0 within the loop since the last new step.
  int clean_exits_ = 0;
};

}  // namespace lockstep::coordinator
