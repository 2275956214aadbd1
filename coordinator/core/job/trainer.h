#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include <absl/time/time.h>

#include "common/base/ids.h"
#include "coordinator/core/job/hang_detector.h"
#include "coordinator/record.pb.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep::coordinator {

// The coordinator keeps this much of a failure's or a warning's text, and of a traceback.
inline constexpr size_t kMessageBytes = 8 << 10;
inline constexpr size_t kTracebackBytes = 64 << 10;

// Returns how long the job's processes get to exit before they are killed.
inline absl::Duration GraceOf(const v1::JobSpec& spec) {
  return absl::Seconds(spec.workers().has_grace() ? spec.workers().grace() : 30);
}

inline bool IsCleanExit(const v1::ProcessEnd& end) {
  return end.exit_code() == 0 && end.signal() == 0;
}

// A Trainer is what the coordinator knows of one training process. The job's Roster owns it.
struct Trainer {
  Trainer(TrainerRecord stored, absl::Time now)
      : id(stored.id()), worker(stored.worker()), record(std::move(stored)), last_heard(now) {}

  // Returns the trainer's name in messages, such as "rank 1 on gpu-7".
  std::string Name() const;
  // Says why the process ended. A failure that the trainer has reported itself comes first.
  std::string DescribeExit(const v1::ProcessEnd& end) const;
  // Returns the traceback that goes with DescribeExit(), which may be empty.
  const std::string& TracebackAt(const v1::ProcessEnd& end) const;
  // Returns the trainer's entry in the event that announces its generation.
  v1::Member AsMember() const;
  // Returns the trainer's row in `lockstep status`.
  v1::TrainerSummary Summarize(absl::Duration heartbeat_timeout) const;

  // Returns whether restart recovery has started the process, as one of a gang.
  bool in_gang() const { return !record.local_slots().empty(); }
  bool has_rank() const { return record.member() || in_gang(); }
  // Returns whether this coordinator process has received the trainer's status.
  bool heard() const { return status.sequence() > 0; }
  bool lost() const { return lost_at.has_value(); }
  // A program closes its connection when it begins to exit, which a frozen one does not.
  bool exiting() const { return lost() && disconnected && failure.empty(); }
  // Returns whether the trainer's state will stay as reported until it gets a new rank.
  bool halted() const {
    return status.phase() == v1::PHASE_HALTED && status.halted_after() >= record.generation();
  }
  // Returns whether the trainer has left its last epoch.
  bool at_end() const { return status.phase() == v1::PHASE_AT_END; }
  bool at_rest() const { return halted() || at_end(); }

  // Returns whether the trainer has a whole training state in memory, though maybe an old one.
  bool holds_state() const {
    return status.has_holding() && status.holding().generation() >= record.trusted_from();
  }
  const v1::Position& position() const { return status.holding().position(); }
  // Orders states from old to new. A later generation counts for more than a later step, because
  // the steps of the earlier generation were given up and redone.
  std::tuple<int64_t, int64_t, int64_t, int32_t> state_version() const {
    return {status.holding().generation(), position().step(), position().epoch(),
            position().passes()};
  }
  bool HoldsStateOf(const Trainer& other) const {
    return holds_state() && state_version() == other.state_version();
  }

  const TrainerId id;
  const WorkerId worker;
  TrainerRecord record;

  // The fields below are not stored. A restarted coordinator learns them anew.
  v1::TrainerStatus status;
  absl::Time last_heard;
  HangDetector hang_detector;
  // The trainer's stream has broken, and no other has replaced it.
  bool disconnected = false;
  // This is when the trainer was dropped for its silence. It keeps its slot, because it may come
  // back with its state.
  std::optional<absl::Time> lost_at;
  // The trainer is to give up its slot: its node is draining, another job takes the slot, or the
  // job has too many trainers.
  bool leaving = false;
  // The trainer has reported this cause of its coming exit, and where the cause arose.
  std::string failure;
  std::string traceback;
  // This is when the trainer was found to hang, and was asked to print its stacks.
  std::optional<absl::Time> hung_at;
  // A profile asks the trainer for this many spans, and gets `timeline` as the answer.
  int timeline_spans = 0;
  std::optional<v1::Timeline> timeline;
};

// A job's trainer ids end with a count, so this map is sorted oldest first.
using Trainers = std::map<TrainerId, Trainer>;

// Returns the name of the trainer that has, or is about to get, `rank`.
std::string NameOfRank(int rank, const std::string& node);
// Names `count` trainers by the `first` of them, as in "rank 1 on gpu-7 and 2 more".
std::string NameOfSeveral(const std::string& first, size_t count);

}  // namespace lockstep::coordinator
