#pragma once

#include <compare>
#include <optional>
#include <string>
#include <utility>

#include <absl/time/time.h>

#include "coordinator/core/job/lifecycle.h"
#include "coordinator/core/job/roster.h"

namespace lockstep::coordinator {

// An Obstacle tells the user why the scheduler cannot give a job its minimum of slots.
struct Obstacle {
  std::string text;
  // Even an empty cluster would not do.
  bool lasting = false;
};

// A QueueEntry is a job's place in the scheduler's queue: how long the job has waited, whose slots
// it may take, and how well its own are protected. scheduling/scheduler.h explains the rules. The
// Job owns it. It is not thread-safe.
class QueueEntry {
 public:
  // Of two waiting jobs, the one with the lesser Order is served first. Time alone never reorders
  // two jobs that have not run.
  struct Order {
    auto operator<=>(const Order&) const = default;

    // This is false for a job that was running a moment ago, and only replaces what it has lost.
    bool starts_anew;
    // This is when the wait began, moved earlier by one period of aging for each level of priority.
    double waiting_since;
    double submit_time;
  };

  // A waiting job gains one level of priority per `aging`. The references must outlive the entry.
  QueueEntry(const JobRecord& stored, const Lifecycle& lifecycle, const Roster& roster,
             absl::Duration aging);
  void Save(JobRecord& record) const;

  int priority() const { return priority_; }
  // A job waits while it has too few slots to train.
  bool waiting() const { return waiting_since_.has_value(); }
  void SetWaiting(bool waiting, absl::Time now);
  const Obstacle& obstacle() const { return obstacle_; }
  void SetObstacle(Obstacle obstacle) { obstacle_ = std::move(obstacle); }
  Order OrderAt(absl::Time now) const;

  // Returns the priority that another job must exceed to preempt this one. After a long wait, that
  // is for a while the priority that this job had aged to.
  int PreemptionThreshold(absl::Time now) const;
  // Returns whether this job is urgent enough to take the slots that `other` can do without.
  bool MayShrink(const QueueEntry& other, absl::Time now) const;
  // Returns whether this job is urgent enough to take all the slots of `other`.
  bool MaySuspend(const QueueEntry& other, absl::Time now) const;

  // A job that was shrunk does not grow again at once.
  void OnShrunk(absl::Time now) { grow_after_ = now + aging_ / 60; }
  bool MayGrow(absl::Time now) const { return now >= grow_after_; }
  // A job that starts again after a suspension gets to train for a while before the next one. That
  // time counts from OnGenerationBegan(), or from now if Lockstep cannot see the job's steps.
  void OnStartedAgain(bool steps_are_visible, absl::Time now);
  void OnGenerationBegan(absl::Time now);

 private:
  absl::Duration Waited(absl::Time now) const;
  int AgedPriority(absl::Time now) const;

  const Lifecycle& lifecycle_;
  const Roster& roster_;
  const absl::Duration aging_;
  const int priority_;
  // These two are in Unix seconds.
  const double submit_time_;
  std::optional<double> waiting_since_;

  // The fields below are not stored.
  Obstacle obstacle_;
  int aged_to_ = 0;
  absl::Time aged_until_ = absl::InfinitePast();
  absl::Time immune_until_ = absl::InfinitePast();
  absl::Time grow_after_ = absl::InfinitePast();
};

}  // namespace lockstep::coordinator
