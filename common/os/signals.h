#pragma once

#include <signal.h>

#include <optional>
#include <vector>

#include <absl/time/time.h>

#include "common/os/files.h"

namespace lockstep {

// Turns signals into reads on a descriptor. Create it before any thread: it blocks the signals in
// the calling thread, and new threads inherit that mask. One thread at a time may read from it.
class SignalReader {
 public:
  explicit SignalReader(const std::vector<int>& signals);

  int fd() const { return fd_.get(); }
  // Returns the next pending signal, after waiting up to `timeout` for one.
  std::optional<int> Next(absl::Duration timeout = absl::ZeroDuration());

 private:
  Descriptor fd_;
};

}  // namespace lockstep
