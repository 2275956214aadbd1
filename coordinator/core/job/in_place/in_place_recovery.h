#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "coordinator/core/job/in_place/checkpoint_ledger.h"
#include "coordinator/core/job/in_place/checkpointing.h"
#include "coordinator/core/job/in_place/ending.h"
#include "coordinator/core/job/in_place/evaluations.h"
#include "coordinator/core/job/in_place/exchange_version.h"
#include "coordinator/core/job/in_place/failure_handler.h"
#include "coordinator/core/job/in_place/generation_plan.h"
#include "coordinator/core/job/in_place/holdup.h"
#include "coordinator/core/job/in_place/job_definition.h"
#include "coordinator/core/job/in_place/membership.h"
#include "coordinator/core/job/in_place/restore.h"
#include "coordinator/core/job/in_place/watchdog.h"
#include "coordinator/core/job/recovery_policy.h"

namespace lockstep::coordinator {

// InPlaceRecovery is the policy for a program whose loop Lockstep runs. When a trainer fails, joins
// or leaves, the others halt and go on in the same processes, as a new generation. Advance() is the
// place to start reading: it calls the parts in order, and carries out PlanGeneration()'s plan.
//
//   JobDefinition     what all trainers must agree on
//   CheckpointLedger  which checkpoints count, and who may write the next
//   Evaluations       the evaluation under way, and the last results
//   Membership        the newest generation, and who holds the state
//   FailureHandler    what a failed trainer costs
//   Watchdog          trainers that are silent or hang
//   Checkpointing     saves that the job waits for
//   Restore           going back to a checkpoint
//   Ending            the final checkpoint, and the code after the loop
//
// A part uses only parts above it in this list. The Job owns this policy. It is not thread-safe.
class InPlaceRecovery final : public RecoveryPolicy {
 public:
  // The parts keep the generation, the ledger and the evaluations in `stored` up to date. The
  // references must outlive the policy.
  InPlaceRecovery(JobRecord& stored, const Timeouts& timeouts, Lifecycle& lifecycle, Roster& roster,
                  NodeFilter& node_filter, EventLog& event_log);

  // Takes over the trainers that restart recovery has started. It may end the job.
  void TakeOverGang(absl::Time now);

  bool GivesWayTo(const Trainer&) override { return false; }
  void OnTrainerRequest(Trainer& trainer, const v1::AttachTrainerRequest& request,
                        absl::Time now) override;
  void OnProcess(Trainer& trainer, const v1::TrainerProcess& process, absl::Time now) override;
  void OnFailure(Trainer& trainer, absl::Time now) override;
  void OnPermanentFailure(Trainer& trainer, const std::string& cause, absl::Time now) override;
  // The trainers get no signal. They halt at a step's boundary, and save.
  void OnCancel(int /*signal*/) override {}
  void Interrupt(const std::string& reason) override;
  void Advance(const Nodes& nodes, absl::Time now) override;
  void OnEnd(v1::FinishedEvent& outcome) override;

  Demand SlotDemand() const override;
  int PerNode() const override { return 0; }
  bool CanShrink() const override { return true; }
  bool Accepts(const WorkerId& worker, const Node& node, absl::Time now) const override;
  Slots HeldSlots(absl::Time /*now*/) const override { return {}; }
  void Place(std::vector<Offer> offers, absl::Time now) override;

  void CompleteOrders(const Trainer& trainer, v1::TrainerOrders& orders) const override;
  bool CompleteAssignment(const Trainer& trainer, v1::Assignment& assignment) const override;
  void CompleteStatus(v1::JobStatus& status, absl::Time now) const override;
  void Save(JobRecord& record) override;

 private:
  // Returns the job's one leader, or an empty id if it has none.
  TrainerId Leader() const;
  bool WantsOneTrainer() const { return restore_.NeedsCheckpointNode() || ending_.repeats(); }

  // Returns false if the trainer was removed, or the job failed, for the `offered` definition.
  bool CheckDefinition(Trainer& trainer, const v1::Definition& offered, absl::Time now);
  void OnNewStatus(Trainer& trainer, const v1::TrainerStatus& status, absl::Time now);
  void RecordStepsAndLogs(const Trainer& trainer, const v1::AttachTrainerRequest& request);

  // These are the steps of Advance(), in order.
  void RollBackIfDrifted(absl::Time now);
  // Returns how many trainers the job keeps.
  int Places() const;
  void ChooseExchangeVersion(absl::Time now);
  void CountSlotsInReach(const Nodes& nodes, absl::Time now);
  void TrackHolders(absl::Time now);
  void HaltIfDue();
  GenerationPlan Plan(absl::Time now);
  void CarryOut(const GenerationPlan& plan, absl::Time now);
  void BeginRestore(absl::Time now);

  const v1::JobSpec& spec_;
  const Timeouts& timeouts_;
  Lifecycle& lifecycle_;
  Roster& roster_;
  const NodeFilter& node_filter_;
  EventLog& event_log_;

  JobDefinition definition_;
  CheckpointLedger ledger_;
  Evaluations evaluations_;
  Membership membership_;
  FailureHandler failures_;
  Watchdog watchdog_;
  Checkpointing checkpointing_;
  Restore restore_;
  Ending ending_;

  // Only trainers of this exchange version restore the state or get a rank.
  int exchange_version_;
  // The members' states were last found to differ after this step.
  std::optional<int64_t> drifted_at_;

  // The fields below are not stored.
  ExchangeVersionChooser version_chooser_;
  GroupFailures group_failures_;
  Holdup holdup_;
  // The job could have this many slots if it were alone. They are counted only if it is not recut.
  int slots_in_reach_ = 0;
};

}  // namespace lockstep::coordinator
