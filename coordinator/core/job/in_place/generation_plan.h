#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "coordinator/core/job/in_place/job_size.h"
#include "coordinator/core/job/trainer.h"

// This file chooses a job's next generation, as a pure function of what the trainers report.
//
// A generation ends with a halt. Once every member has halted or is gone, the furthest state is
// known for certain, and the next generation starts from it. The trainer that holds that state is
// the *source*. If nobody holds a state, one trainer restores it from a checkpoint, or offers the
// initial one, and is then the source.
namespace lockstep::coordinator {

// GroupFailures counts the process groups that have failed in a row although all members lived.
struct GroupFailures {
  int count = 0;
  // This generation is counted already.
  int64_t last_generation = 0;
};

// A PlanInput is everything that the next generation depends on.
struct PlanInput {
  // These are all of the job's trainers, oldest first.
  std::vector<const Trainer*> trainers;
  // This is the generation that is ending.
  GenerationRecord generation;
  JobSize size;
  int exchange_version = 0;
  bool cancelling = false;
  // This trainer, if any, has restored the state since the last generation.
  TrainerId restorer;
  // This trainer, if any, writes the checkpoints and leads.
  TrainerId owner;
  // A restore would go back to this step.
  int64_t saved_step = 0;
  GroupFailures group_failures;
  // The job's trainers have failed on these nodes before.
  std::set<WorkerId> suspect_workers;

  absl::Time now;
  // After a restore, trainers that are still starting are waited for until this time.
  absl::Time last_call_ends = absl::InfinitePast();
  // A silent trainer that may hold the state is waited for this long.
  absl::Duration holder_grace;
};

// A GenerationPlan says what the job is to do, and why. Its fields apply in their order.
struct GenerationPlan {
  enum class Action : uint8_t {
    // Wait for members to halt, or for more trainers to start.
    kWait,
    // Wait for a silent or busy trainer that may hold the job's state.
    kWaitForState,
    // Go back to the last checkpoint.
    kRestore,
    // Remove `blamed` as a failed attempt.
    kRemoveFailed,
    // Remove `blamed` as a failed attempt, and keep off its node for a while.
    kRemoveUnfit,
    // Save the source's state, and then end the job.
    kSaveAndCancel,
    // Save the source's state, and then remove `released`. A trainer of the job's exchange version
    // restores that checkpoint later.
    kSaveAndChangeVersion,
    // Save the source's state, then remove `released`, and wait for more trainers.
    kSaveAndWait,
    // Remove `released`, and begin `generation`.
    kBegin,
  };

  struct Member {
    TrainerId id;
    // The member needs the source's state.
    bool receives = false;
  };

  // The job goes on from this trainer's state. It is empty if there is none to go on from yet.
  TrainerId source;
  // This replaces PlanInput::group_failures.
  GroupFailures group_failures;
  // If the last process group failed, this says how. It is one more reason for the halt.
  std::string group_error;
  // These trainers are in a later epoch than the source, and are removed at once. A loop cannot go
  // back to an earlier epoch, but a new process can.
  std::vector<TrainerId> too_far_ahead;

  Action action = Action::kWait;
  // This tells the user what the job waits for, why `blamed` goes, or why the generation begins.
  std::string reason;
  TrainerId blamed;
  std::vector<TrainerId> released;

  // The rest is for kBegin. The members are sorted by rank, and `owner` is one of them.
  GenerationRecord generation;
  std::vector<Member> members;
  TrainerId owner;
};

GenerationPlan PlanGeneration(const PlanInput& input);

// Returns whether the trainer holds the job's state, and not one that the job has left behind.
bool HoldsCurrentState(const Trainer& trainer, const GenerationRecord& generation,
                       const TrainerId& restorer);

// Adds a reason for halting `generation`, unless it is empty, repeated, or one too many to show.
void AddHaltReason(GenerationRecord& generation, const std::string& reason);

}  // namespace lockstep::coordinator
