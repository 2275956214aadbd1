#include "coordinator/core/job/trainer.h"

#include <csignal>

#include <absl/strings/strip.h>

#include "common/os/process.h"

namespace lockstep::coordinator {
namespace {

// What a killed process said last is rarely why it was killed.
bool WordsCount(const v1::ProcessEnd& end) { return end.signal() != SIGKILL || end.stopped(); }

}  // namespace

std::string Trainer::Name() const {
  return record.generation() > 0 || in_gang()
             ? absl::StrCat("rank ", record.rank(), " on ", record.node())
             : absl::StrCat("the trainer in slot ", record.slot(), " of ", record.node());
}

std::string Trainer::DescribeExit(const v1::ProcessEnd& end) const {
  if (!failure.empty()) return absl::StrCat(Name(), " failed: ", failure);
  std::string text = absl::StrCat(Name(), " ", DescribeEnd(end.exit_code(), end.signal()));
  if (record.overdue()) {
    text = Name() + " left its training loop, and had not exited when workers.grace was over";
  } else if (end.exit_code() == 0 && end.signal() == 0) {
    // Only the library's own last words say anything about that.
    std::string_view why = end.last_words();
    return absl::StrCat(text, absl::ConsumePrefix(&why, "lockstep:")
                                  ? absl::StrCat(":", why)
                                  : " before its training loop ended");
  }
  if (end.last_words().empty() || !WordsCount(end)) return text;
  return absl::StrCat(end.traceback().empty() ? text : Name() + " failed", ": ", end.last_words());
}

const std::string& Trainer::TracebackAt(const v1::ProcessEnd& end) const {
  return failure.empty() && WordsCount(end) ? end.traceback() : traceback;
}

}  // namespace lockstep::coordinator
