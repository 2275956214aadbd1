#pragma once

#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "common/os/process.h"

namespace lockstep::daemon {

// Owns a Python process that has imported a script's libraries, and whose forks run the script. A
// fork becomes a child of the worker, and is then no different from a process that the worker has
// started. The other end is python/lockstep/_launcher/template.py. Use it from the worker's main
// thread.
class TemplateProcess {
 public:
  // Starts the template for the processes that `options` describes. It is not ready() at once.
  static absl::StatusOr<TemplateProcess> Start(ProcessOptions options, bool snapshots);

  // Returns an error once the template has ended. Call it when fd() is readable.
  absl::Status Service();
  int fd() const { return socket_.get(); }
  bool ready() const { return ready_; }

  // Does what Process::Start() would, given the script that the template has. It
  // blocks for some milliseconds. After an error the template is of no more use.
  absl::StatusOr<Process> Fork(const ProcessOptions& options);

 private:
  TemplateProcess(Process process, Descriptor socket)
      : process_(std::move(process)), socket_(std::move(socket)) {}

  Process process_;
  Descriptor socket_;
  bool ready_ = false;
};

}  // namespace lockstep::daemon
