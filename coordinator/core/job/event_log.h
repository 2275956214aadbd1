#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/time/time.h>

#include "coordinator/record.pb.h"
#include "lockstep/v1/event.pb.h"

namespace lockstep::coordinator {

// Numbers a job's events, follows its steps, and accounts for the time that it loses.
class EventLog {
 public:
  EventLog(std::string job, ProgressRecord progress)
      : job_(std::move(job)), progress_(std::move(progress)) {}

  // A new event, to be given its kind before the next call.
  v1::Event& Add(absl::Time now);
  void Warn(std::string message, absl::Time now, const std::string& traceback = "");

  // Takes a step or skipped event from a trainer, unless that step is recorded already.
  void RecordStep(const v1::Event& reported);
  // The same for a call of `log`.
  void RecordLog(const v1::LogCall& call);
  // The job goes on from `position`. Any later steps are announced as lost.
  void ContinueFrom(const v1::Position& position, absl::Time now);
  // Returns whether `epoch` is still to be announced, and takes it as announced from here on.
  bool CloseEpoch(int64_t epoch);

  // A trainer has had to abandon `step`.
  void NoteAbandoned(int64_t step);
  // The newest generation began with this transfer, or with none if `bytes` is 0.
  void NoteTransfer(int64_t bytes, double seconds) { transfer_ = {bytes, seconds}; }
  // Absent before the second step. `paused` says that no generation is training `now`.
  std::optional<double> Goodput(bool paused, absl::Time now) const;

  // Returns the failures since the job last came further than ever before, this one included.
  int CountFailure();

  const ProgressRecord& progress() const { return progress_; }
  std::vector<v1::Event> TakeEvents() { return std::exchange(events_, {}); }

 private:
  v1::Event& Append(v1::Event event);
  void AccountTime(int64_t generation, int64_t step, double time);

  std::string job_;
  ProgressRecord progress_;
  std::vector<v1::Event> events_;
  std::pair<int64_t, double> transfer_;
};

}  // namespace lockstep::coordinator
