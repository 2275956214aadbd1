#pragma once

#include <string>

#include <absl/time/time.h>

#include "lockstep/v1/trainer.pb.h"

namespace lockstep::coordinator {

// A HangDetector tells from one trainer's heartbeats whether its training thread advances, waits
// for others, or hangs. Each Trainer owns one. It is not thread-safe.
class HangDetector {
 public:
  // `undisturbed` says that the job is not recovering from a failure. The time that the last
  // advance took is then one that this trainer may need again.
  void OnHeartbeat(const v1::Pulse& heartbeat, bool undisturbed, absl::Time now);
  // Treats the trainer as having just advanced, after a time in which it could not be heard.
  void RestartClock(absl::Time now) { advanced_at_ = heard_at_ = now; }

  // Returns how long the trainer is known not to have advanced. Silence adds nothing to this.
  absl::Duration standstill() const { return heard_at_ - advanced_at_; }
  // Returns how much of the standstill was spent in a collective that the trainer was told to
  // abandon. No peer can hold it up there, so it is stuck by itself, as in a call to its GPU.
  absl::Duration ignoring_halt() const;
  // Returns how long the trainer may stand still, given the job's hang timeout.
  absl::Duration Allowance(absl::Duration timeout) const;
  // Returns whether the trainer has stood still for longer than its own work may take.
  bool Overdue(absl::Duration timeout, bool someone_waits) const;
  // Returns whether the trainer has been waiting for others for longer than `time`.
  bool HasWaitedFor(absl::Duration time) const { return waiting() && standstill() > time; }

  // Returns whether the trainer's next advance is up to its peers.
  bool in_collective() const;
  bool forming() const { return heartbeat_.activity() == v1::ACTIVITY_FORMING; }
  // Returns whether the trainer's next advance is up to its peers or the coordinator.
  bool waiting() const { return in_collective() || heartbeat_.activity() == v1::ACTIVITY_WAITING; }
  // Returns what the trainer is doing, such as "the forward pass".
  std::string activity() const;
  // Returns whether the trainer runs user code that could be marked as a long task, and is not.
  bool in_unmarked_code() const;
  const v1::Pulse& heartbeat() const { return heartbeat_; }

 private:
  // A slow kind of work, or a trainer that holds up nobody, gets this many times as long.
  static constexpr int kLeniency = 10;

  bool in_step() const;

  v1::Pulse heartbeat_;
  absl::Time advanced_at_;
  absl::Time heard_at_;
  absl::Time undisturbed_at_;
  // These are the least allowances, learnt from how long the trainer's steps have taken.
  absl::Duration learnt_for_work_;
  absl::Duration learnt_for_waits_;
};

}  // namespace lockstep::coordinator
