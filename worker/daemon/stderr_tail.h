#pragma once

#include <string>
#include <string_view>

#include <absl/time/time.h>

#include "lockstep/v1/worker_service.pb.h"

namespace lockstep::daemon {

// Keeps those lines of a process's standard error that explain its end: a Python traceback, or else
// the last line. It is not thread-safe.
class StderrTail {
 public:
  void AddLine(std::string_view line, absl::Time now);
  // Fills in `last_words`, `traceback` and `time`. `end` must have its exit code and signal.
  void Explain(v1::ProcessEnd& end, absl::Time now) const;

 private:
  std::string last_line_;
  // These are Lockstep's notice that a loop was left unfinished, and the line just before it.
  std::string exit_notice_;
  std::string before_notice_;
  // These are Python's newest traceback, and its last line once that has come.
  std::string traceback_;
  std::string exception_;
  absl::Time traceback_began_;
  int lines_after_traceback_ = 0;
};

}  // namespace lockstep::daemon
