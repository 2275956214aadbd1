#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <utility>

#include <absl/status/statusor.h>

#include "common/os/files.h"

namespace lockstep::daemon {

// The clock of leases, in milliseconds. It also counts the time for which the machine sleeps.
int64_t LeaseClock();
inline constexpr int64_t kEndlessLease = INT64_MAX;

// A process beside the worker that pauses a trainer while its lease has run out, and kills all
// trainers when the worker dies. It therefore works when the worker itself is frozen. A trainer is
// its process group, and whatever has left that group with the trainer's id in its environment.
class Watchdog {
 public:
  // It forks, so call it before any thread is started.
  static absl::StatusOr<Watchdog> Start();

  Watchdog(Watchdog&&) = default;
  Watchdog& operator=(Watchdog&&) = delete;
  // Waits for the process to end.
  ~Watchdog();

  // Lets a trainer run until LeaseClock() reaches `lease_end`.
  void Renew(const std::string& trainer, pid_t group, int64_t lease_end) const;
  // The trainer has ended. If it was paused, what is left of it is killed.
  void Forget(const std::string& trainer) const { Renew(trainer, /*group=*/0, /*lease_end=*/0); }
  // An error if the process has ended.
  absl::Status Check() const;

 private:
  explicit Watchdog(Descriptor socket) : socket_(std::move(socket)) {}

  Descriptor socket_;
};

}  // namespace lockstep::daemon
