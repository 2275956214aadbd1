#include "worker/rpc/activity.h"

#include <algorithm>
#include <array>
#include <optional>
#include <thread>
#include <utility>

#include <absl/base/no_destructor.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/clock.h>

#include "common/base/text.h"
#include "common/net/protocol.h"
#include "worker/rpc/coordinator_client.h"

namespace lockstep {
namespace {

struct Mark {
  int64_t step = 0;
  v1::Activity activity = v1::ACTIVITY_UNSPECIFIED;
  absl::Time time;
};

struct LongTask {
  std::string name;
  double timeout = 0;
};

constexpr int64_t kMarksKept = 8192;
constexpr size_t kTaskNameBytes = 200;

constinit absl::Mutex mutex(absl::kConstInit);
// A ring, in which beat n is at n % kMarksKept. Beats count from 1.
std::array<Mark, kMarksKept> marks ABSL_GUARDED_BY(mutex);
int64_t beats ABSL_GUARDED_BY(mutex) = 0;
int64_t beats_cleared ABSL_GUARDED_BY(mutex) = 0;
int64_t current_step ABSL_GUARDED_BY(mutex) = 0;
int64_t current_share ABSL_GUARDED_BY(mutex) = 0;
double current_speed ABSL_GUARDED_BY(mutex) = 0;
std::thread::id training_thread ABSL_GUARDED_BY(mutex);
void (*print_stacks)() ABSL_GUARDED_BY(mutex) = nullptr;
int64_t stacks_printed_at ABSL_GUARDED_BY(mutex) = -1;

// The heartbeat reads it until the process ends.
std::optional<LongTask>& CurrentTask() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  static absl::NoDestructor<std::optional<LongTask>> task;
  return *task;
}

// Returns the task before. The change is a beat, so that the time allowed starts anew.
std::optional<LongTask> SwitchTask(std::optional<LongTask> task)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  const v1::Activity activity = marks[beats % kMarksKept].activity;
  marks[++beats % kMarksKept] = {current_step, activity, absl::Now()};
  return std::exchange(CurrentTask(), std::move(task));
}

}  // namespace

void engine::Beat(v1::Activity activity) {
  const absl::MutexLock lock(mutex);
  marks[++beats % kMarksKept] = {current_step, activity, absl::Now()};
  training_thread = std::this_thread::get_id();
}

std::function<void()> engine::BeginLongTask(std::string name, double timeout) {
  name.resize(std::min(name.size(), kTaskNameBytes));
  const absl::MutexLock lock(mutex);
  if (training_thread != std::this_thread::get_id()) return [] {};
  return [outer = SwitchTask(LongTask{ValidUtf8(name), timeout})] {
    const absl::MutexLock end_lock(mutex);
    SwitchTask(outer);
  };
}

void engine::OfferStacks(void (*print)()) {
  const absl::MutexLock lock(mutex);
  print_stacks = print;
}

void engine::NoteStep(int64_t step) {
  const absl::MutexLock lock(mutex);
  current_step = step;
}

void engine::NoteDeviceLag(absl::Duration lag) {
  const absl::MutexLock lock(mutex);
  absl::Time& time = marks[beats % kMarksKept].time;
  time = std::min(time + lag, absl::Now());
}

void engine::NoteShare(int64_t micro_batches, double speed) {
  const absl::MutexLock lock(mutex);
  current_share = micro_batches;
  current_speed = speed;
}

void engine::ClearTimeline() {
  const absl::MutexLock lock(mutex);
  beats_cleared = beats;
}

v1::Pulse engine::ReadPulse() {
  const absl::MutexLock lock(mutex);
  v1::Pulse pulse;
  pulse.set_beats(beats);
  pulse.set_activity(marks[beats % kMarksKept].activity);
  pulse.set_micro_batches(current_share);
  pulse.set_speed(current_speed);
  if (const std::optional<LongTask>& task = CurrentTask()) {
    pulse.set_long_task(task->name);
    pulse.set_long_task_timeout(task->timeout);
  }
  pulse.set_offers_stacks(print_stacks != nullptr && stacks_printed_at != beats);
  return pulse;
}

void engine::PrintStacks() {
  void (*print)() = nullptr;
  int64_t beat = 0;
  {
    const absl::MutexLock lock(mutex);
    if (stacks_printed_at != beats) print = print_stacks;
    beat = beats;
  }
  if (print == nullptr) return;
  print();
  const absl::MutexLock lock(mutex);
  stacks_printed_at = beat;
}

v1::Timeline engine::ReadTimeline(int most_spans) {
  const absl::MutexLock lock(mutex);
  v1::Timeline timeline;
  const int64_t count = std::min({int64_t{most_spans}, kMarksKept, beats - beats_cleared});
  for (int64_t beat = beats - count + 1; beat <= beats; ++beat) {
    const Mark& mark = marks[beat % kMarksKept];
    v1::Span& span = *timeline.add_spans();
    span.set_step(mark.step);
    span.set_activity(mark.activity);
    span.set_start(UnixSeconds(mark.time));
  }
  return timeline;
}

}  // namespace lockstep
