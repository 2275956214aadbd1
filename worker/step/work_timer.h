#pragma once

#include <chrono>
#include <optional>

#include <absl/time/time.h>
#include <c10/core/Event.h>

namespace lockstep::engine {

// Times work that is queued on a device, without waiting for it. Not thread-safe.
class WorkTimer {
 public:
  explicit WorkTimer(c10::Device device);

  void Start();
  void Stop();

  // Returns the device's time between Start() and Stop(). On a GPU, call this and lag() only once
  // the stream has passed the stop.
  absl::Duration elapsed() const;
  // Returns how much longer the device took than the host.
  absl::Duration lag() const;

 private:
  void Record(std::optional<c10::Event>& event) const;

  const c10::Device device_;
  std::chrono::steady_clock::time_point started_;
  absl::Duration on_host_;
  std::optional<c10::Event> start_;
  std::optional<c10::Event> stop_;
};

}  // namespace lockstep::engine
