#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include <absl/functional/function_ref.h>

namespace lockstep::daemon {

// Cuts a stream of bytes into whole lines, however the bytes arrive. It is not thread-safe.
class LineBuffer {
 public:
  using Sink = absl::FunctionRef<void(std::string)>;

  // A longer line is split, so that a program that never ends one cannot use up the memory.
  static constexpr size_t kLongestLine = 1U << 20U;

  // Passes each line that `bytes` complete to `sink`, without its newline.
  void Append(std::string_view bytes, Sink sink) {
    // A line that was flushed has been passed on, so its own newline must not add an empty one.
    if (!bytes.empty() && std::exchange(flushed_, false) && bytes[0] == '\n')
      bytes.remove_prefix(1);
    while (!bytes.empty()) {
      const size_t room = kLongestLine - partial_.size();
      const size_t newline = bytes.substr(0, room + 1).find('\n');
      if (newline == std::string_view::npos && bytes.size() <= room) {
        partial_ += bytes;
        return;
      }
      partial_ += bytes.substr(0, std::min(newline, room));
      bytes.remove_prefix(newline == std::string_view::npos ? room : newline + 1);
      sink(std::exchange(partial_, {}));
    }
  }

  // Returns whether the unfinished line is being drawn over, as a progress bar is.
  bool redrawing() const { return !partial_.empty() && partial_.find('\r') < partial_.size() - 1; }

  // Passes on the unfinished line, if there is one.
  void Flush(Sink sink) {
    if (partial_.empty()) return;
    flushed_ = true;
    sink(std::exchange(partial_, {}));
  }

 private:
  std::string partial_;
  bool flushed_ = false;
};

}  // namespace lockstep::daemon
