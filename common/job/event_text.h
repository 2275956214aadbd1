#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include "lockstep/v1/event.pb.h"

// This file turns a job's events into lines of text for people.
namespace lockstep {

// Returns the state's name in lower case, such as "succeeded".
std::string StateName(v1::JobState state);

// Says how large a snapshot is, what it cost, and which nodes hold it.
std::string FormatCopies(int64_t bytes, double cost_seconds,
                         const google::protobuf::RepeatedPtrField<std::string>& nodes);
inline bool HasEnded(v1::JobState state) {
  return state == v1::JOB_STATE_SUCCEEDED || state == v1::JOB_STATE_FAILED ||
         state == v1::JOB_STATE_CANCELLED;
}

// Returns an event as one line, or nothing for a step, which a progress line shows instead. Control
// characters in names and messages come out as escapes.
std::optional<std::string> FormatEvent(const v1::Event& event);

// Builds a job's progress line from its events. It is not thread-safe.
class Progress {
 public:
  void Update(const v1::Event& event);
  // Returns the line with a bar that fits it into `columns`, or without a bar if `columns` is 0.
  // The line is empty before the first step.
  std::string Line(int columns) const;

 private:
  struct Sample {
    double time;
    int64_t samples;
    double loss;
  };

  int64_t total_steps_ = 0;
  v1::StepEvent last_;
  // Speed and loss are averaged over these latest steps.
  std::deque<Sample> recent_;
};

// Chooses which of a job's events to print, so that frequent steps and metrics do not drown the
// rest. It is not thread-safe.
class EventPrinter {
 public:
  // Without `progress_lines`, the caller shows progress() in its own way.
  explicit EventPrinter(bool progress_lines) : progress_lines_(progress_lines) {}

  // Returns the line to print for `event`, if any. The caller must pass every event, in order.
  std::optional<std::string> LineFor(const v1::Event& event);
  const Progress& progress() const { return progress_; }

 private:
  struct Series {
    int64_t last_step = 0;
    double told_at = 0;
  };

  const bool progress_lines_;
  Progress progress_;
  double progress_told_at_ = 0;
  double snapshot_told_at_ = 0;
  // Each series of logged figures is throttled by itself, under the first of its names.
  std::map<std::string, Series> series_;
};

}  // namespace lockstep
