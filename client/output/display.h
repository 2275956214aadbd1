#pragma once

#include <optional>
#include <string>

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>

#include "client/output/dashboard.h"
#include "common/job/event_text.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep::client {

// "[node rank 1] text"
std::string FormatLogLine(const v1::LogLine& line);

// Shows a job as it runs: events on standard output, as JSON or for people, and its trainers' lines
// on standard error. A terminal gets a live progress bar, and a pipe a line now and then.
// Thread-safe.
class Display {
 public:
  // Unless the trainers' lines are shown too, a failure's warning comes with its traceback, and a
  // terminal also gets the dashboard.
  Display(bool json, bool with_logs);
  ~Display();

  void Show(const v1::ReadEventsResponse& page);
  void Show(const v1::ReadLogsResponse& page);
  // A line from the CLI itself, on standard error.
  void Note(const std::string& line);

  // The job's end, if it has been shown.
  std::optional<v1::FinishedEvent> outcome() const;
  // The error with which to end for a job that did not succeed. Its traceback is printed first.
  absl::Status Blame(const std::string& otherwise);
  // Whether standard output can no longer be written, as when `head` has seen enough.
  bool reader_gone() const;

 private:
  void HideBar() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DrawBar() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const bool json_;
  const bool with_logs_;
  const bool live_;
  mutable absl::Mutex mutex_;
  Narrator narrator_ ABSL_GUARDED_BY(mutex_);
  Dashboard dashboard_ ABSL_GUARDED_BY(mutex_);
  int lines_shown_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<v1::FinishedEvent> outcome_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lockstep::client
