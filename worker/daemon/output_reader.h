#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include <absl/functional/function_ref.h>
#include <absl/time/time.h>

#include "common/os/process.h"
#include "worker/daemon/line_buffer.h"

namespace lockstep::daemon {

// Reads one process's standard output and standard error as lines, without blocking. It also passes
// on the unfinished lines that a person waits for: a progress bar, and a prompt for input. It is
// not thread-safe.
class OutputReader {
 public:
  using Sink = absl::FunctionRef<void(std::string line, bool from_stderr)>;
  using Tap = std::function<void(std::string_view bytes, bool from_stderr)>;

  // Has `tap` called with all bytes, exactly as they are read.
  void SetTap(Tap tap) { tap_ = std::move(tap); }

  // Reads one block of each stream, which is fair to the other trainers. With `shows_prompts`, an
  // unfinished line is passed on once the process has been silent for a moment.
  void ReadSome(Process& process, bool shows_prompts, Sink sink);
  // Reads all that an ended process has left in its pipes, including unfinished lines.
  void ReadRest(Process& process, Sink sink);

 private:
  enum class Flush : uint8_t { kProgressBars, kProgressBarsAndPrompts, kEverything };

  void Read(Descriptor& pipe, bool from_stderr, Flush flush, Sink sink);

  Tap tap_;
  LineBuffer stdout_;
  LineBuffer stderr_;
  absl::Time bar_shown_at_;
  absl::Time last_output_at_;
};

}  // namespace lockstep::daemon
