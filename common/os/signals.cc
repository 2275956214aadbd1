#include "common/os/signals.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include <absl/log/check.h>

#include "common/os/process.h"

namespace lockstep {

SignalReader::SignalReader(const std::vector<int>& signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : signals) sigaddset(&set, number);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  // A parent that ignores SIGCHLD passes that on, and children could then not be waited for.
  (void)signal(SIGCHLD, SIG_DFL);
  fd_ = Descriptor(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK));
  CHECK(fd_.valid());
}

std::optional<int> SignalReader::Next(absl::Duration timeout) {
  signalfd_siginfo info{};
  if (!AwaitReadable(fd(), timeout) || read(fd(), &info, sizeof(info)) <= 0) return std::nullopt;
  return static_cast<int>(info.ssi_signo);
}

}  // namespace lockstep
