#include "coordinator/core/job/queue_entry.h"

#include <algorithm>

#include "common/net/protocol.h"

namespace lockstep::coordinator {
namespace {

// This many levels are beyond any difference in priority.
constexpr int64_t kMostLevelsGained = 1000;

}  // namespace

QueueEntry::QueueEntry(const JobRecord& stored, const Lifecycle& lifecycle, const Roster& roster,
                       absl::Duration aging)
    : lifecycle_(lifecycle),
      roster_(roster),
      aging_(aging),
      priority_(stored.spec().priority()),
      submit_time_(stored.submit_time()) {
  if (stored.has_waiting_since()) waiting_since_ = stored.waiting_since();
}

void QueueEntry::Save(JobRecord& record) const {
  record.clear_waiting_since();
  if (waiting_since_) record.set_waiting_since(*waiting_since_);
}

void QueueEntry::SetWaiting(bool waiting, absl::Time now) {
  if (waiting) {
    if (!waiting_since_) waiting_since_ = UnixSeconds(now);
    return;
  }
  if (AgedPriority(now) > PreemptionThreshold(now)) {
    aged_to_ = AgedPriority(now);
    aged_until_ = now + aging_;
  }
  waiting_since_.reset();
  obstacle_ = {};
}

absl::Duration QueueEntry::Waited(absl::Time now) const {
  return waiting_since_ ? std::max(absl::ZeroDuration(), now - FromUnixSeconds(*waiting_since_))
                        : absl::ZeroDuration();
}

int QueueEntry::AgedPriority(absl::Time now) const {
  return priority_ + static_cast<int>(std::min(Waited(now) / aging_, kMostLevelsGained));
}

int QueueEntry::PreemptionThreshold(absl::Time now) const {
  return now < aged_until_ ? aged_to_ : priority_;
}

QueueEntry::Order QueueEntry::OrderAt(absl::Time now) const {
  const bool was_running =
      roster_.placed() > 0 && !lifecycle_.suspended() && Waited(now) < aging_ / 10;
  return {.starts_anew = !was_running,
          .waiting_since = waiting_since_.value_or(0) - (priority_ * absl::ToDoubleSeconds(aging_)),
          .submit_time = submit_time_};
}

bool QueueEntry::MayShrink(const QueueEntry& other, absl::Time now) const {
  return &other != this && other.lifecycle_.Competes() &&
         AgedPriority(now) > other.PreemptionThreshold(now);
}

bool QueueEntry::MaySuspend(const QueueEntry& other, absl::Time now) const {
  if (&other == this || !other.lifecycle_.Competes() || other.lifecycle_.suspended()) return false;
  // Two jobs that each have a part of what they need must not wait for each other.
  if (other.waiting()) {
    const Order theirs = other.OrderAt(now);
    return theirs.starts_anew && (OrderAt(now) < theirs || other.obstacle_.lasting);
  }
  return priority_ > other.PreemptionThreshold(now) && now >= other.immune_until_;
}

void QueueEntry::OnStartedAgain(bool steps_are_visible, absl::Time now) {
  immune_until_ = now + aging_ / (steps_are_visible ? 1 : 10);
}

void QueueEntry::OnGenerationBegan(absl::Time now) {
  immune_until_ = std::min(immune_until_, now + aging_ / 10);
}

}  // namespace lockstep::coordinator
