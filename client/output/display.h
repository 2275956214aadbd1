#pragma once

#include <optional>
#include <string>

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>

#include "client/output/dashboard.h"
#include "common/job/event_text.h"
#include "lockstep/v1/job_service.pb.h"

// The live output of `lockstep run` and `lockstep watch`.
namespace lockstep::client {

// Returns a trainer's line as "[node rank 1] text", or with the prefix that its job asks for.
std::string FormatLogLine(const v1::LogLine& line);

// Shows a job as it runs. Events go to standard output, as JSON or for people. A trainer's lines go
// to the stream that it wrote them to, or with JSON all to standard error. A terminal gets a live
// progress bar, and a pipe a line now and then. It is thread-safe.
class Display {
 public:
  // `with_logs` says that the caller shows the trainers' lines too. Without them, a failure's
  // warning comes with its traceback, and a terminal also gets the dashboard.
  Display(bool json, bool with_logs);
  ~Display();

  void Show(const v1::ReadEventsResponse& page);
  void Show(const v1::ReadLogsResponse& page);
  // Prints a line from the CLI itself on standard error.
  void Note(const std::string& line);

  // Returns the job's final event, once it has been shown.
  std::optional<v1::FinishedEvent> outcome() const;
  // Prints the traceback of a job that did not succeed, and returns its error, or `fallback` if the
  // job has none.
  absl::Status ReportFailure(const std::string& fallback);
  // Returns whether standard output can no longer be written, as when `head` has seen enough.
  bool stdout_closed() const;

 private:
  void HideBar() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DrawBar() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const bool json_;
  const bool with_logs_;
  // This is true if standard output is a terminal on which the bar can be redrawn.
  const bool live_;
  mutable absl::Mutex mutex_;
  EventPrinter event_printer_ ABSL_GUARDED_BY(mutex_);
  Dashboard dashboard_ ABSL_GUARDED_BY(mutex_);
  int lines_shown_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<v1::FinishedEvent> outcome_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lockstep::client
