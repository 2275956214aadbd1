#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include "lockstep/v1/event.pb.h"

// A job's events in words.
namespace lockstep {

// "succeeded"
std::string StateName(v1::JobState state);
inline bool HasEnded(v1::JobState state) {
  return state == v1::JOB_STATE_SUCCEEDED || state == v1::JOB_STATE_FAILED ||
         state == v1::JOB_STATE_CANCELLED;
}

// An event as a line for people, or nothing for a step, which a progress line shows instead.
// CoordinatorClient characters in names and messages come out as escapes.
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

// Chooses what to say of a job's events, so that frequent ones do not drown the rest.
class Narrator {
 public:
  // Without `progress_lines`, the caller shows progress() in its own way.
  explicit Narrator(bool progress_lines) : progress_lines_(progress_lines) {}

  // Must see all events.
  std::optional<std::string> Tell(const v1::Event& event);
  const Progress& progress() const { return progress_; }

 private:
  struct Series {
    int64_t last_step = 0;
    double told_at = 0;
  };

  const bool progress_lines_;
  Progress progress_;
  double progress_told_at_ = 0;
  // Logged figures, by the first of their names.
  std::map<std::string, Series> series_;
};

}  // namespace lockstep
