#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <absl/time/time.h>

#include "coordinator/core/job/event_log.h"
#include "coordinator/core/job/in_place/checkpoint_ledger.h"
#include "coordinator/core/job/in_place/evaluations.h"
#include "coordinator/core/job/in_place/generation_plan.h"
#include "coordinator/core/job/in_place/holdup.h"
#include "coordinator/core/job/lifecycle.h"
#include "coordinator/core/job/roster.h"

namespace lockstep::coordinator {

// Membership knows who holds a job's state and how far that state has come: the newest generation,
// the restorer that stands in for it after a restore, and the epoch. Trainers leave the job through
// it, so that their duties pass to others. InPlaceRecovery owns it. It is not thread-safe.
class Membership {
 public:
  // Membership keeps `stored.generation` up to date. That and the other references must outlive it.
  Membership(JobRecord& stored, const Lifecycle& lifecycle, Roster& roster, EventLog& event_log,
             CheckpointLedger& ledger, Evaluations& evaluations);
  void Save(JobRecord& record) const;

  const GenerationRecord& generation() const { return generation_; }
  bool halting() const { return generation_.halt() != v1::HALT_UNSPECIFIED; }
  // Tells the members to end their generation. A halt never becomes less urgent. `reason` is shown
  // with the next generation.
  void Halt(v1::Halt urgency, const std::string& reason = "");
  // Halts a generation whose members are all waiting for each other.
  void HaltDeadlock();
  // Gives the ranks of a kBegin plan to its members, and announces the generation.
  void Begin(const GenerationPlan& plan, int64_t total_steps, absl::Time now);

  // Takes a trainer's rank and duties away, and halts its generation. It keeps its slot.
  void Exclude(Trainer& trainer, const std::string& reason);
  // Excludes a trainer and erases it from the roster.
  void Remove(Trainer& trainer, const std::string& reason = "");

  // The restorer is the trainer that was told to restore the state, until the next generation.
  const TrainerId& restorer() const { return restorer_; }
  void SetRestorer(const Trainer& trainer) { restorer_ = trainer.id; }
  // Returns whether the trainer holds the job's state, and not one that the job has left behind.
  bool IsCurrent(const Trainer& trainer) const {
    return HoldsCurrentState(trainer, generation_, restorer_);
  }
  // Returns whether some member holds a state, or has not reattached to say so yet.
  bool HoldersLeft() const;

  // The epoch is unknown while nobody holds the state.
  std::optional<int64_t> epoch() const { return epoch_; }
  void ForgetEpoch() { epoch_.reset(); }
  // Moves the job on to the holder's epoch, if that is a later one.
  void CatchUpWith(const Trainer& holder, absl::Time now);
  // Announces the end of `epoch`, unless it was announced before.
  void AnnounceEpoch(const Trainer& holder, int64_t epoch, absl::Time now);
  // Makes the job go on from `position` in `epoch`, and gives up whatever came after that.
  void ContinueFrom(const v1::Position& position, int64_t epoch, absl::Time now);
  // Opens the barrier at an epoch's end once every member has reached it.
  void OpenBarrierIfReached(Holdup& holdup);

  // Returns whether the trainer is told to leave its generation, and how soon.
  v1::Halt HaltOrderFor(const Trainer& trainer) const;
  // Adds the trainer's rank assignment, its halt, the epoch and the open barriers.
  void CompleteOrders(const Trainer& trainer, v1::TrainerOrders& orders) const;

 private:
  const Lifecycle& lifecycle_;
  Roster& roster_;
  EventLog& event_log_;
  CheckpointLedger& ledger_;
  Evaluations& evaluations_;

  GenerationRecord& generation_;
  TrainerId restorer_;
  std::optional<int64_t> epoch_;
  int64_t barriers_passed_;
};

}  // namespace lockstep::coordinator
