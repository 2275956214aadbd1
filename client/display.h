#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>

#include <absl/synchronization/mutex.h>

#include "lockstep/v1/job_service.pb.h"

namespace lockstep::client {

// "[node rank 1] text"
std::string FormatLogLine(const v1::LogLine& line);

// An event as a line for people, or nothing for a step, which a progress line shows instead.
std::optional<std::string> FormatEvent(const v1::Event& event);

// Follows a job's steps, and says how far it is.
class Progress {
 public:
  void Follow(const v1::Event& event);
  // With a bar that fits it into `columns`, or without one for 0. Empty before the first step.
  std::string Line(int columns) const;

 private:
  struct Sample {
    double time;
    int64_t samples;
    double loss;
  };

  int64_t total_steps_ = 0;
  v1::StepEvent last_;
  // The latest steps, over which speed and loss are averaged.
  std::deque<Sample> recent_;
};

// Shows a job as it runs: events on standard output, as JSON or for people, and its trainers' lines
// on standard error. A terminal gets a live progress bar, and a pipe a line now and then.
// Thread-safe.
class Display {
 public:
  explicit Display(bool json);
  ~Display();

  void Show(const v1::ReadEventsResponse& page);
  void Show(const v1::ReadLogsResponse& page);
  // A line from the CLI itself, on standard error.
  void Note(const std::string& line);

  // The job's end, if it has been shown.
  std::optional<v1::FinishedEvent> outcome() const;
  // Whether standard output can no longer be written, as when `head` has seen enough.
  bool reader_gone() const;

 private:
  void HideBar() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DrawBar() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const bool json_;
  const bool live_;
  mutable absl::Mutex mutex_;
  Progress progress_ ABSL_GUARDED_BY(mutex_);
  bool bar_shown_ ABSL_GUARDED_BY(mutex_) = false;
  double last_line_time_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<v1::FinishedEvent> outcome_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lockstep::client
