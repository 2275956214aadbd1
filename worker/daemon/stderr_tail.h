#pragma once

#include <string>
#include <string_view>

#include <absl/time/time.h>

#include "lockstep/v1/worker_service.pb.h"

namespace lockstep::daemon {

// Keeps what a process's standard error says about why it is about to end.
class StderrTail {
 public:
  void Hear(std::string_view line, absl::Time now);
  // Fills in `last_words`, `traceback` and `time`, given the exit code and the signal.
  void Tell(v1::ProcessEnd& end, absl::Time now) const;

 private:
  std::string last_line_;
  // The library's remark on a loop that was left unfinished, and the script's last line before it.
  std::string remark_;
  std::string before_remark_;
  // Python's newest traceback, and its last line once that has come.
  std::string traceback_;
  std::string exception_;
  absl::Time traceback_began_;
  int lines_since_ = 0;
};

}  // namespace lockstep::daemon
