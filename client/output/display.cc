#include "client/output/display.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "client/output/json.h"
#include "client/output/tables.h"

namespace lockstep::client {
namespace {

bool IsCapableTerminal() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

winsize TerminalSize() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size : winsize{24, 80};
}

}  // namespace

std::string FormatLogLine(const v1::LogLine& line) {
  if (line.has_prefix()) return line.prefix() + line.text();
  return absl::StrCat("[", line.node(), " rank ", line.rank(), "] ", line.text());
}

Display::Display(bool json, bool with_logs)
    : json_(json),
      with_logs_(with_logs),
      live_(!json && IsCapableTerminal()),
      event_printer_(!live_) {}

Display::~Display() {
  const absl::MutexLock lock(mutex_);
  HideBar();
}

void Display::Show(const v1::ReadEventsResponse& page) {
  if (page.events().empty()) return;  // Drawing the bar anew would erase what the user is typing.
  const absl::MutexLock lock(mutex_);
  HideBar();
  for (const v1::Event& event : page.events()) {
    if (live_) dashboard_.Update(event);
    if (event.has_finished()) outcome_ = event.finished();
    if (json_) {
      std::cout << EventToJson(event) << '\n';
    } else if (event.finished().has_error()) {
      // The caller prints this error, which it gets from ReportFailure().
    } else if (const std::optional<std::string> line = event_printer_.LineFor(event)) {
      std::cout << *line << '\n';
      // The indentation keeps the lines of an exception's message from passing for events.
      if (event.warning().has_traceback() && !with_logs_)
        std::cout << PrintableLines(event.warning().traceback(), /*indent=*/"  ") << '\n';
    }
  }
  DrawBar();
}

void Display::Show(const v1::ReadLogsResponse& page) {
  if (page.lines().empty()) return;
  const absl::MutexLock lock(mutex_);
  HideBar();
  for (const v1::LogLine& line : page.lines()) {
    // With JSON, a program reads standard output, so only events may go there.
    (json_ || line.stream() == "stderr" ? std::cerr : std::cout) << FormatLogLine(line) + "\n"
                                                                 << std::flush;
  }
  DrawBar();
}

void Display::Note(const std::string& line) {
  const absl::MutexLock lock(mutex_);
  HideBar();
  std::cerr << PrintableLines(line) + "\n";
  DrawBar();
}

std::optional<v1::FinishedEvent> Display::outcome() const {
  const absl::MutexLock lock(mutex_);
  return outcome_;
}

absl::Status Display::ReportFailure(const std::string& fallback) {
  const v1::FinishedEvent end = outcome().value_or(v1::FinishedEvent());
  if (end.has_traceback()) Note(end.traceback());
  return absl::AbortedError(end.has_error() ? end.error() : fallback);
}

bool Display::stdout_closed() const {
  const absl::MutexLock lock(mutex_);
  return std::cout.fail();
}

void Display::HideBar() {
  if (lines_shown_ == 0) return;
  for (std::cout << "\r\x1b[K"; --lines_shown_ > 0;) std::cout << "\x1b[A\x1b[K";
  std::cout << std::flush;
}

void Display::DrawBar() {
  if (live_ && !outcome_) {
    const winsize size = TerminalSize();
    std::vector<std::string> lines =
        with_logs_ ? std::vector<std::string>() : dashboard_.Lines(size.ws_col);
    // A dashboard taller than the terminal would scroll, and could not be redrawn.
    if (lines.size() >= size.ws_row) lines.clear();
    lines.push_back(event_printer_.progress().Line(size.ws_col));
    std::cout << absl::StrJoin(lines, "\n");
    lines_shown_ = static_cast<int>(lines.size());
  }
  std::cout << std::flush;
}

}  // namespace lockstep::client
