#pragma once

#include <string>

#include <absl/time/time.h>

#include "lockstep/v1/trainer.pb.h"

namespace lockstep::coordinator {

// Tells from a trainer's pulses whether it advances, waits for others, or hangs.
class HangDetector {
 public:
  // `undisturbed` says that no failure is being dealt with, so that the time which the last advance
  // took is one that this trainer may need again.
  void Follow(const v1::Pulse& pulse, bool undisturbed, absl::Time now);
  void Excuse(absl::Time now) { advanced_at_ = heard_at_ = now; }

  // How long it is known not to have advanced. Silence adds nothing to that.
  absl::Duration standstill() const { return heard_at_ - advanced_at_; }
  // How much of that it has spent in a collective which it was told to abandon. No peer can hold it
  // up there, so it is stuck by itself, as in a call to its GPU.
  absl::Duration ignoring_halt() const;
  // How long it may stand still, given the job's hang timeout.
  absl::Duration Allowance(absl::Duration timeout) const;
  // Whether it has stood still for longer than its own work may take.
  bool Overdue(absl::Duration timeout, bool someone_waits) const;

  // Whether its next advance is up to its peers; or to them or the coordinator.
  bool in_collective() const;
  bool forming() const { return pulse_.activity() == v1::ACTIVITY_FORMING; }
  bool waiting() const { return in_collective() || pulse_.activity() == v1::ACTIVITY_WAITING; }
  // "the forward pass"
  std::string activity() const;
  // Whether it runs code of the user's that could be marked as a long task, and is not.
  bool in_unmarked_code() const;
  const v1::Pulse& pulse() const { return pulse_; }

  // What a slow kind of work, or a trainer that holds up nobody, gets on top.
  static constexpr int kLeniency = 10;

 private:
  bool in_step() const;

  v1::Pulse pulse_;
  absl::Time advanced_at_;
  absl::Time heard_at_;
  absl::Time undisturbed_at_;
  // The least allowances, from how long its steps have been seen to take.
  absl::Duration learnt_for_work_;
  absl::Duration learnt_for_waits_;
};

}  // namespace lockstep::coordinator
