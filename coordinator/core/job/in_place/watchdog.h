#pragma once

#include <absl/time/time.h>

#include "coordinator/core/job/in_place/failure_handler.h"
#include "coordinator/core/job/in_place/holdup.h"
#include "coordinator/core/job/in_place/membership.h"
#include "coordinator/core/job/lifecycle.h"
#include "coordinator/core/job/roster.h"
#include "coordinator/core/timeouts.h"

namespace lockstep::coordinator {

// A Watchdog finds the trainers that fail without exiting: those that fall silent, linger after an
// exception, or hang. It keeps its findings in the trainers. InPlaceRecovery owns it. It is not
// thread-safe.
class Watchdog {
 public:
  // The references must outlive the watchdog.
  Watchdog(const v1::JobSpec& spec, const Timeouts& timeouts, const Lifecycle& lifecycle,
           Roster& roster, Membership& membership, FailureHandler& failures)
      : spec_(spec),
        timeouts_(timeouts),
        lifecycle_(lifecycle),
        roster_(roster),
        membership_(membership),
        failures_(failures) {}

  // Excludes or removes such trainers, which may end the job.
  void DropUnresponsive(const Nodes& nodes, absl::Time now);
  // Returns whether nobody holds the state, and a silent trainer on a live node is still to be
  // judged. A restore would remove that trainer without counting its failure, so a script that
  // falls silent in every attempt would start for ever.
  bool AwaitSilent(const Nodes& nodes, Holdup& holdup) const;
  // Returns how long the members may take to form their process group.
  absl::Duration ConnectTimeout(absl::Duration hang_timeout) const;

 private:
  void DropSilent(const Nodes& nodes, absl::Time now);
  // `node` is the lost trainer's, which is still known.
  void JudgeLost(Trainer& trainer, const Node& node, bool holders_left, absl::Time now);
  // Has a trainer killed once it has taken longer to exit than the job's grace.
  void LimitExit(Trainer& trainer, absl::Duration exiting_for, absl::Time now);
  void DropLingering(absl::Time now);
  // Returns whether a trainer was removed.
  bool DropHung(absl::Duration timeout, absl::Time now);
  void DropStuckAfterLoop();
  void BreakDeadlock(absl::Duration timeout);

  const v1::JobSpec& spec_;
  const Timeouts& timeouts_;
  const Lifecycle& lifecycle_;
  Roster& roster_;
  Membership& membership_;
  FailureHandler& failures_;
};

}  // namespace lockstep::coordinator
