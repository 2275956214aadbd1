#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "coordinator/core/job/event_log.h"
#include "coordinator/core/job/lifecycle.h"
#include "coordinator/core/job/node_filter.h"
#include "coordinator/core/job/recovery_policy.h"
#include "coordinator/core/job/restart/snapshot_ledger.h"
#include "coordinator/core/job/roster.h"

namespace lockstep::coordinator {

// RestartRecovery runs a command as torchrun would. The processes of one start are a *gang*: they
// start together, learn their ranks from their environment, and all stop when one fails. They never
// call the coordinator, so all that is known of them comes from their workers.
//
// A gang is judged only once none of it is left. By then every node has either confirmed the end of
// its processes or been lost, which tells a script's own failure from one that a dead peer caused.
//
// If the script takes snapshots, the SnapshotLedger manages those. A planned stop then waits for a
// last snapshot, and the job's end waits until its snapshots are stored or removed.
//
// The Job owns this policy. It is not thread-safe.
class RestartRecovery final : public RecoveryPolicy {
 public:
  // The policy keeps its stored state in `record`. The references must outlive it.
  RestartRecovery(JobRecord& record, Lifecycle& lifecycle, Roster& roster, NodeFilter& node_filter,
                  EventLog& event_log)
      : spec_(record.spec()),
        gang_(*record.mutable_gang()),
        lifecycle_(lifecycle),
        roster_(roster),
        node_filter_(node_filter),
        event_log_(event_log),
        snapshots_(record, roster, node_filter, event_log) {}

  bool GivesWayTo(const Trainer& caller) override;
  void OnTrainerRequest(Trainer&, const v1::AttachTrainerRequest&, absl::Time) override {}
  void OnProcess(Trainer& trainer, const v1::TrainerProcess& process, absl::Time now) override;
  void OnSnapshotReport(const WorkerId& worker, const v1::SnapshotReport& report) override {
    snapshots_.OnReport(worker, report);
  }
  void OnFailure(Trainer&, absl::Time) override {}
  void OnPermanentFailure(Trainer& trainer, const std::string& cause, absl::Time now) override;
  void OnCancel(int signal) override;
  // An interrupted gang starts again without counting as a failure of the script.
  void Interrupt(const std::string& reason) override;
  void Advance(const Nodes& nodes, absl::Time now) override;
  void OnEnd(v1::FinishedEvent&) override {}

  Demand SlotDemand() const override;
  int PerNode() const override { return spec_.workers().per_node(); }
  bool IsSaving() const override { return snapshots_.storing(); }
  bool CanShrink() const override { return false; }
  bool Accepts(const WorkerId& worker, const Node& node, absl::Time now) const override;
  Slots HeldSlots(absl::Time now) const override { return now < hold_until_ ? slots_ : Slots(); }
  // A running gang that could be larger with `offers` is interrupted, to start again on them.
  void Place(std::vector<Offer> offers, absl::Time now) override;

  void CompleteOrders(const Trainer&, v1::TrainerOrders&) const override {}
  bool CompleteAssignment(const Trainer& trainer, v1::Assignment& assignment) const override;
  void CompleteWorkerOrders(std::map<WorkerId, v1::AttachWorkerResponse>& all) const override;
  bool TakeNewWorkerOrders() override { return snapshots_.TakeNewOrders(); }
  void CompleteStatus(v1::JobStatus& status, absl::Time now) const override;
  void Save(JobRecord&) override {}

 private:
  bool HasFailed() const;
  // Returns whether no process has failed or been told to stop.
  bool IsIntact() const {
    return gang_.stop_signal() == 0 && gang_.deferred_signal() == 0 && !HasFailed();
  }
  // Rank 0 starts first, because its worker picks the port that the others must know.
  bool MayStart(const Trainer& trainer) const {
    return trainer.record.rank() == 0 || gang_.master_port() > 0;
  }
  // These return the sizes at which a gang may start. LargestFit() returns 0 if none fits.
  int SmallestSize() const;
  int LargestFit(int slots) const;
  void AdvanceGang(const Nodes& nodes, absl::Time now);
  SnapshotGoal CurrentGoal() const;
  void Start(int size, std::vector<Offer> offers, absl::Time now);
  void AnnounceStart(absl::Time now);
  // Does nothing if the processes are stopping already.
  void Stop(int signal);
  // Does the same, but first lets an intact gang take a last snapshot.
  void StopAfterSnapshot(int signal);
  // Stops the gang because one of its processes is gone.
  void StopBroken();
  // Notes what became of the trainer's process and node. Returns whether it is gone for good.
  bool CheckProcess(const Trainer& trainer, const Nodes& nodes, bool gang_failed);
  // Returns whether all trainers that are left are dead, though their workers cannot say so.
  bool AreKnownDead(const Nodes& nodes) const;
  void ConsiderAsCause(const Trainer& trainer, const v1::ProcessEnd& end);
  // Ends the job, or leaves it to start another gang.
  void Judge(absl::Time now);
  // Decides how the job is to end, unless that is decided already.
  void Conclude(v1::JobState state, const std::string& error = "",
                const std::string& traceback = "");

  const v1::JobSpec& spec_;
  GangRecord& gang_;
  Lifecycle& lifecycle_;
  Roster& roster_;
  NodeFilter& node_filter_;
  EventLog& event_log_;
  SnapshotLedger snapshots_;

  // These ends were reported since the last Advance().
  std::map<TrainerId, v1::ProcessEnd> ends_;
  // The fields below only pace the starts, so they are not stored.
  absl::Time started_at_ = absl::InfinitePast();
  absl::Time start_after_ = absl::InfinitePast();
  std::optional<absl::Time> failed_at_;
  std::optional<absl::Time> stop_deferred_at_;
  std::optional<absl::Time> concluded_at_;
  std::optional<absl::Time> could_grow_since_;
  Slots slots_;
  absl::Time hold_until_ = absl::InfinitePast();
};

}  // namespace lockstep::coordinator
