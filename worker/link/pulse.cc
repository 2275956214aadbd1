#include "worker/link/pulse.h"

#include <algorithm>
#include <array>

#include <absl/synchronization/mutex.h>
#include <absl/time/clock.h>

#include "common/protocol.h"
#include "worker/engine/control.h"

namespace lockstep {
namespace {

struct Mark {
  int64_t step = 0;
  v1::Activity activity = v1::ACTIVITY_UNSPECIFIED;
  absl::Time time;
};

constexpr int64_t kMarksKept = 8192;

constinit absl::Mutex mutex(absl::kConstInit);
// A ring, in which beat n is at n % kMarksKept. Beats count from 1.
std::array<Mark, kMarksKept> marks ABSL_GUARDED_BY(mutex);
int64_t beats ABSL_GUARDED_BY(mutex) = 0;
int64_t beats_cleared ABSL_GUARDED_BY(mutex) = 0;
int64_t current_step ABSL_GUARDED_BY(mutex) = 0;
int64_t current_share ABSL_GUARDED_BY(mutex) = 0;
double current_speed ABSL_GUARDED_BY(mutex) = 0;

}  // namespace

void engine::Beat(v1::Activity activity) {
  const absl::MutexLock lock(mutex);
  marks[++beats % kMarksKept] = {current_step, activity, absl::Now()};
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

v1::Pulse link::ReadPulse() {
  const absl::MutexLock lock(mutex);
  v1::Pulse pulse;
  pulse.set_beats(beats);
  pulse.set_activity(marks[beats % kMarksKept].activity);
  pulse.set_micro_batches(current_share);
  pulse.set_speed(current_speed);
  return pulse;
}

v1::Timeline link::ReadTimeline(int most_spans) {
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
