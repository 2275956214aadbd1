#include "worker/daemon/stderr_tail.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>

#include "common/base/text.h"
#include "common/net/protocol.h"

namespace lockstep::daemon {
namespace {

constexpr size_t kLineBytes = 500;
constexpr size_t kTracebackBytes = 16 << 10;
// A process that goes on for longer than this after a traceback has handled the exception.
constexpr int kMaxLinesAfterTraceback = 100;
constexpr absl::Duration kMaxTimeAfterTraceback = absl::Minutes(1);
// The Python module prints this as the interpreter exits, and so after a message of sys.exit().
constexpr std::string_view kExitNotice = "lockstep: the loop was left";

// torch.distributed puts "[rank3]: " before each line of an uncaught exception.
std::string_view WithoutRank(std::string_view line) {
  const size_t end = line.find("]:");
  if (!line.starts_with("[rank") || end == std::string_view::npos) return line;
  return line.substr(std::min(line.size(), end + 3));
}

}  // namespace

void StderrTail::AddLine(std::string_view line, absl::Time now) {
  line = absl::StripTrailingAsciiWhitespace(WithoutRank(line));
  if (line.empty()) return;
  // The heading may follow a progress bar, which leaves its line unfinished.
  constexpr std::string_view kHeading = "Traceback (most recent call last):";
  const bool begins = line.ends_with(kHeading);
  line = line.substr(0, kLineBytes);
  if (line.starts_with(kExitNotice)) {
    exit_notice_ = line;
    before_notice_ = last_line_;
  }
  last_line_ = absl::StripLeadingAsciiWhitespace(line);
  if (begins) {
    // A traceback that follows another at once was caused by it, so the earlier time counts.
    if (traceback_.empty() || now - traceback_began_ > absl::Milliseconds(100))
      traceback_began_ = now;
    traceback_ = kHeading;
    exception_.clear();
    lines_after_traceback_ = 0;
  } else if (!traceback_.empty() && exception_.empty()) {
    if (traceback_.size() > kTracebackBytes) traceback_.erase(0, traceback_.find('\n') + 1);
    absl::StrAppend(&traceback_, "\n", line);
    if (!line.starts_with(' ')) exception_ = line;
  } else {
    ++lines_after_traceback_;
  }
}

void StderrTail::Explain(v1::ProcessEnd& end, absl::Time now) const {
  const bool fatal = !exception_.empty() && lines_after_traceback_ <= kMaxLinesAfterTraceback &&
                     now - traceback_began_ < kMaxTimeAfterTraceback;
  // What follows the notice comes from the handlers that run at exit, and explains nothing.
  std::string_view cause = exit_notice_.empty() ? last_line_ : exit_notice_;
  if (!before_notice_.empty() && (end.exit_code() != 0 || end.signal() != 0))
    cause = before_notice_;
  end.set_last_words(ValidUtf8(fatal ? exception_ : cause));
  end.set_time(UnixSeconds(fatal ? traceback_began_ : now));
  if (fatal) end.set_traceback(ValidUtf8(traceback_));
}

}  // namespace lockstep::daemon
