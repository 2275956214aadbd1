#include "worker/runtime/activity.h"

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
#include "worker/runtime/fault_points.h"

namespace lockstep::engine {
namespace {

constexpr int64_t kSpansKept = 8192;
constexpr size_t kTaskNameBytes = 200;

struct ActivityRecord {
  struct Span {
    int64_t step = 0;
    v1::Activity activity = v1::ACTIVITY_UNSPECIFIED;
    absl::Time start;
  };

  struct LongTask {
    std::string name;
    double timeout = 0;
  };

  Span& present() { return spans[begun % kSpansKept]; }
  void Begin(v1::Activity activity) { spans[++begun % kSpansKept] = {step, activity, absl::Now()}; }
  // Returns the task before. The change counts as progress, so the time allowed starts anew.
  std::optional<LongTask> SwitchTask(std::optional<LongTask> next) {
    Begin(present().activity);
    return std::exchange(task, std::move(next));
  }

  // Span n of this ring is at n % kSpansKept. The spans count from 1.
  std::array<Span, kSpansKept> spans;
  int64_t begun = 0;
  int64_t begun_before_generation = 0;
  int64_t step = 0;
  int64_t micro_batches = 0;
  double speed = 0;
  std::optional<LongTask> task;
  std::thread::id training_thread;
  void (*print_stacks)() = nullptr;
  int64_t begun_when_printed = -1;
};

constinit absl::Mutex record_mutex(absl::kConstInit);
// It is never destroyed, since the heartbeats go on while the process exits.
absl::NoDestructor<ActivityRecord> the_record ABSL_GUARDED_BY(record_mutex);

}  // namespace

void BeginActivity(v1::Activity activity) {
  {
    const absl::MutexLock lock(record_mutex);
    the_record->Begin(activity);
    the_record->training_thread = std::this_thread::get_id();
  }
  ReachFaultPoint(v1::Activity_Name(activity));
}

void NoteStep(int64_t step) {
  const absl::MutexLock lock(record_mutex);
  the_record->step = step;
}

void NoteDeviceLag(absl::Duration lag) {
  const absl::MutexLock lock(record_mutex);
  absl::Time& start = the_record->present().start;
  start = std::min(start + lag, absl::Now());
}

void NoteShare(int64_t micro_batches, double speed) {
  const absl::MutexLock lock(record_mutex);
  the_record->micro_batches = micro_batches;
  the_record->speed = speed;
}

void ClearTimeline() {
  const absl::MutexLock lock(record_mutex);
  the_record->begun_before_generation = the_record->begun;
}

std::function<void()> BeginLongTask(std::string name, double timeout) {
  name.resize(std::min(name.size(), kTaskNameBytes));
  const absl::MutexLock lock(record_mutex);
  if (the_record->training_thread != std::this_thread::get_id()) return [] {};
  return [outer = the_record->SwitchTask({{ValidUtf8(name), timeout}})] {
    const absl::MutexLock end_lock(record_mutex);
    the_record->SwitchTask(outer);
  };
}

void OfferStacks(void (*print)()) {
  const absl::MutexLock lock(record_mutex);
  the_record->print_stacks = print;
}

v1::Pulse ReadHeartbeat() {
  const absl::MutexLock lock(record_mutex);
  ActivityRecord& record = *the_record;
  v1::Pulse heartbeat;
  heartbeat.set_beats(record.begun);
  heartbeat.set_activity(record.present().activity);
  heartbeat.set_micro_batches(record.micro_batches);
  heartbeat.set_speed(record.speed);
  if (record.task) {
    heartbeat.set_long_task(record.task->name);
    heartbeat.set_long_task_timeout(record.task->timeout);
  }
  heartbeat.set_offers_stacks(record.print_stacks != nullptr &&
                              record.begun_when_printed != record.begun);
  return heartbeat;
}

v1::Timeline ReadTimeline(int most_spans) {
  const absl::MutexLock lock(record_mutex);
  const ActivityRecord& record = *the_record;
  const int64_t count =
      std::min({int64_t{most_spans}, kSpansKept, record.begun - record.begun_before_generation});
  v1::Timeline timeline;
  for (int64_t number = record.begun - count + 1; number <= record.begun; ++number) {
    const ActivityRecord::Span& kept = record.spans[number % kSpansKept];
    v1::Span& span = *timeline.add_spans();
    span.set_step(kept.step);
    span.set_activity(kept.activity);
    span.set_start(UnixSeconds(kept.start));
  }
  return timeline;
}

void PrintStacks() {
  void (*print)() = nullptr;
  int64_t begun = 0;
  {
    const absl::MutexLock lock(record_mutex);
    begun = the_record->begun;
    if (the_record->begun_when_printed != begun) print = the_record->print_stacks;
  }
  if (print == nullptr) return;
  print();
  const absl::MutexLock lock(record_mutex);
  the_record->begun_when_printed = begun;
}

}  // namespace lockstep::engine
