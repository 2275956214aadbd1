#include "client/display.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include <absl/strings/str_cat.h>

#include "client/json.h"

namespace lockstep::client {
namespace {

bool IsCapableTerminal() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

int TerminalColumns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

std::string FormatLogLine(const v1::LogLine& line) {
  return absl::StrCat("[", line.node(), " rank ", line.rank(), "] ", line.text());
}

Display::Display(bool json, bool with_logs)
    : json_(json), with_logs_(with_logs), live_(!json && IsCapableTerminal()), narrator_(!live_) {}

Display::~Display() {
  const absl::MutexLock lock(mutex_);
  HideBar();
}

void Display::Show(const v1::ReadEventsResponse& page) {
  const absl::MutexLock lock(mutex_);
  HideBar();
  for (const v1::Event& event : page.events()) {
    if (event.has_finished()) outcome_ = event.finished();
    if (json_) {
      std::cout << EventToJson(event) << '\n';
    } else if (event.finished().has_error()) {
      // The caller reports that as its own error.
    } else if (const std::optional<std::string> line = narrator_.Tell(event)) {
      std::cout << *line << '\n';
      if (event.warning().has_traceback() && !with_logs_)
        std::cout << event.warning().traceback() << '\n';
    }
  }
  DrawBar();
}

void Display::Show(const v1::ReadLogsResponse& page) {
  if (page.lines().empty()) return;
  const absl::MutexLock lock(mutex_);
  HideBar();
  for (const v1::LogLine& line : page.lines()) {
    // Standard output is the events' alone if those are for a program to read.
    (json_ || line.stream() == "stderr" ? std::cerr : std::cout) << FormatLogLine(line) + "\n"
                                                                 << std::flush;
  }
  DrawBar();
}

void Display::Note(const std::string& line) {
  const absl::MutexLock lock(mutex_);
  HideBar();
  std::cerr << line + "\n";
  DrawBar();
}

std::optional<v1::FinishedEvent> Display::outcome() const {
  const absl::MutexLock lock(mutex_);
  return outcome_;
}

absl::Status Display::Blame(const std::string& otherwise) {
  const v1::FinishedEvent end = outcome().value_or(v1::FinishedEvent());
  if (end.has_traceback()) Note(end.traceback());
  return absl::AbortedError(end.has_error() ? end.error() : otherwise);
}

bool Display::reader_gone() const {
  const absl::MutexLock lock(mutex_);
  return std::cout.fail();
}

void Display::HideBar() {
  if (std::exchange(bar_shown_, false)) std::cout << "\r\x1b[K" << std::flush;
}

void Display::DrawBar() {
  if (live_ && !outcome_) {
    std::cout << narrator_.progress().Line(TerminalColumns());
    bar_shown_ = true;
  }
  std::cout << std::flush;
}

}  // namespace lockstep::client
