#include "worker/step/work_timer.h"

#include <algorithm>

#include "worker/collective/streams.h"

namespace lockstep::engine {

WorkTimer::WorkTimer(c10::Device device) : device_(device) {
  if (device.is_cpu()) return;
  // An event with PyTorch's own default flag does not record the time.
  start_.emplace(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  stop_.emplace(device.type(), c10::EventFlag::BACKEND_DEFAULT);
}

void WorkTimer::Record(std::optional<c10::Event>& event) const {
  if (event) event->record(collective::CurrentStream(device_));
}

void WorkTimer::Start() {
  started_ = std::chrono::steady_clock::now();
  Record(start_);
}

void WorkTimer::Stop() {
  Record(stop_);
  on_host_ = absl::FromChrono(std::chrono::steady_clock::now() - started_);
}

absl::Duration WorkTimer::elapsed() const {
  return start_ ? absl::Milliseconds(start_->elapsedTime(*stop_)) : on_host_;
}

absl::Duration WorkTimer::lag() const {
  return std::max(elapsed() - on_host_, absl::ZeroDuration());
}

}  // namespace lockstep::engine
