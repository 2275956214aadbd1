#include "worker/link/pulse.h"

#include <atomic>

#include "worker/engine/control.h"

namespace lockstep {
namespace {

std::atomic<v1::Activity> current_activity = v1::ACTIVITY_UNSPECIFIED;
std::atomic<int64_t> beats = 0;

}  // namespace

void engine::Beat(v1::Activity activity) {
  current_activity = activity;
  ++beats;
}

v1::Pulse link::ReadPulse() {
  v1::Pulse pulse;
  pulse.set_beats(beats);
  pulse.set_activity(current_activity);
  return pulse;
}

}  // namespace lockstep
