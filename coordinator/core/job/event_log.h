#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <absl/time/time.h>

#include "common/base/ids.h"
#include "coordinator/record.pb.h"
#include "lockstep/v1/event.pb.h"

namespace lockstep::coordinator {

// An EventLog numbers a job's events, tracks its steps, and accounts for the time that it loses. It
// owns the job's ProgressRecord, and keeps each event only until the event is handed out to be
// stored. The Job owns it. It is not thread-safe.
class EventLog {
 public:
  EventLog(JobId job, ProgressRecord progress)
      : job_(std::move(job)), progress_(std::move(progress)) {}

  // Adds an event. The caller must give it its kind before adding another.
  v1::Event& Add(absl::Time now);
  void Warn(std::string message, absl::Time now, const std::string& traceback = "");
  // Warns unless this coordinator process has already given the same warning.
  void WarnOnce(std::string message, absl::Time now);
  // Adds the job's last event.
  void Finish(const v1::FinishedEvent& outcome, absl::Time now);

  // Adds a trainer's step event or skipped event, unless that step is recorded already.
  void RecordStep(const v1::Event& reported);
  // Notes that a torchrun script, which reports no steps, has come as far as `step`.
  void NoteStep(int64_t step);
  // Adds a trainer's call of `log`, unless that call is recorded already.
  void RecordLog(const v1::LogCall& call);
  // Notes that the job goes on from `position`, and announces any later steps as lost.
  void ContinueFrom(const v1::Position& position, absl::Time now);
  // Returns whether `epoch` is still to be announced, and counts it as announced from here on.
  bool CloseEpoch(int64_t epoch);

  // Notes that a trainer has had to abandon `step`.
  void NoteAbandoned(int64_t step);
  // Notes the transfer with which the newest generation began. `bytes` is 0 if there was none.
  void NoteTransfer(int64_t bytes, double seconds) { transfer_ = {bytes, seconds}; }
  // Returns the share of the time that was not lost to recoveries, or nothing before the second
  // step. `stalled` says that no generation is training at present.
  std::optional<double> Goodput(bool stalled, absl::Time now) const;

  // Counts a failed attempt. Returns how many there have been since the job last got further than
  // ever before.
  int CountFailure();

  // Notes that the job's experiment trackers have the events up to `seq`.
  void NoteTracked(int64_t seq);
  // Brings the latest figures up to date with the events that TakeEvents() will return.
  void UpdateFigures(const JobRecord& record);

  const ProgressRecord& progress() const { return progress_; }
  std::vector<v1::Event> TakeEvents() { return std::exchange(events_, {}); }

 private:
  v1::Event& Append(v1::Event event);
  void AccountTime(int64_t generation, int64_t step, double time);

  const JobId job_;
  ProgressRecord progress_;
  std::vector<v1::Event> events_;
  std::pair<int64_t, double> transfer_;
  std::set<std::string> warned_;
};

}  // namespace lockstep::coordinator
