#pragma once

#include <map>
#include <optional>
#include <string>

#include <absl/strings/str_cat.h>
#include <absl/time/time.h>

#include "common/base/ids.h"
#include "coordinator/core/job/hang_detector.h"
#include "coordinator/record.pb.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep::coordinator {

// What is kept of a failure's or a warning's text, and of a traceback.
inline constexpr size_t kMessageBytes = 8 << 10;
inline constexpr size_t kTracebackBytes = 64 << 10;

// See WorkersSpec.grace.
inline absl::Duration GraceOf(const v1::JobSpec& spec) {
  return absl::Seconds(spec.workers().has_grace() ? spec.workers().grace() : 30);
}

// A trainer process, as the coordinator sees it.
struct Trainer {
  Trainer(TrainerRecord stored, absl::Time now)
      : id(stored.id()), worker(stored.worker()), record(std::move(stored)), last_heard(now) {}

  std::string Name() const;
  // Why it ended, in its own words if it has reported a failure.
  std::string DescribeExit(const v1::ProcessEnd& end) const;
  const std::string& TracebackAt(const v1::ProcessEnd& end) const;

  bool in_gang() const { return !record.local_slots().empty(); }
  // Whether this coordinator process has heard its status.
  bool heard() const { return status.sequence() > 0; }
  bool lost() const { return lost_at.has_value(); }
  // A program closes its connection when it begins to exit, which a frozen one does not.
  bool exiting() const { return lost() && disconnected && failure.empty(); }
  bool holds_state() const {
    return status.has_holding() && status.holding().generation() >= record.trusted_from();
  }
  // Whether its state will stay as reported until it gets a new seat.
  bool halted() const {
    return status.phase() == v1::PHASE_HALTED && status.halted_after() >= record.generation();
  }

  const TrainerId id;
  const WorkerId worker;
  TrainerRecord record;

  // The rest is learnt anew after a restart.
  v1::TrainerStatus status;
  absl::Time last_heard;
  HangDetector vitals;
  // Its stream was seen to break, and no other has replaced it.
  bool disconnected = false;
  // It was dropped for its silence. It keeps its slot, because it may come back with its state.
  std::optional<absl::Time> lost_at;
  // Its node is draining, or the job has too many.
  bool leaving = false;
  // What it gave as the cause of its coming exit, and where that arose.
  std::string failure;
  std::string traceback;
  // It hangs, and has been asked for its stacks since then.
  std::optional<absl::Time> hung_at;
  // For a profile: how many spans it is being asked for, and its answer.
  int timeline_spans = 0;
  std::optional<v1::Timeline> timeline;
};

// By id, which sorts them oldest first.
using Trainers = std::map<TrainerId, Trainer>;

}  // namespace lockstep::coordinator
