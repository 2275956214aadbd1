#pragma once

#include <memory>

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

// Shorthand for c10's streams and events, which work on any kind of device.
namespace lockstep::collective {

inline c10::Stream CurrentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

inline c10::Stream SideStream(c10::Device device, bool high_priority = false) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, high_priority);
}

// Returns an event that passes once the work now queued on `stream` is done. It is null on a CPU,
// where that work is done already.
inline std::shared_ptr<c10::Event> RecordEvent(c10::Stream stream) {
  if (stream.device().is_cpu()) return nullptr;
  auto event = std::make_shared<c10::Event>(stream.device_type());
  event->record(stream);
  return event;
}

// Makes later work on `stream` wait for `event`. The host does not wait.
inline void QueueBehind(const std::shared_ptr<c10::Event>& event, c10::Stream stream) {
  if (event != nullptr) event->block(stream);
}

}  // namespace lockstep::collective
