#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include <absl/time/time.h>

#include "common/base/ids.h"
#include "coordinator/core/job/event_log.h"
#include "coordinator/core/job/in_place/job_definition.h"
#include "coordinator/core/job/trainer.h"
#include "coordinator/record.pb.h"

namespace lockstep::coordinator {

// Returns whether `name` can only mean a folder directly within the job's checkpoint folder.
bool IsFolderName(std::string_view name);

// Tells a `new_job` of the checkpoints that an `earlier` job, which must have some, has left in the
// same folder.
void InheritCheckpoints(const LedgerRecord& earlier, JobRecord& new_job);

// A CheckpointLedger decides who may write a job's next checkpoint, which checkpoints count, and
// which are removed. The coordinator never touches the folder. One trainer, the *owner*, does as it
// is told, and each checkpoint passes through these states:
//
//   lease granted -> written -> committed -> marked -> retired -> pruned
//
// A lease that is lost before its commit goes straight to retired. InPlaceRecovery owns the ledger.
// It is not thread-safe.
class CheckpointLedger {
 public:
  // The ledger keeps `stored.ledger` up to date. That, the spec in `stored` and the other
  // references must outlive it.
  CheckpointLedger(JobRecord& stored, const JobDefinition& definition, EventLog& event_log)
      : job_(stored.id()),
        spec_(stored.spec()),
        fresh_(stored.fresh()),
        definition_(definition),
        event_log_(event_log),
        record_(*stored.mutable_ledger()) {}

  TrainerId owner() const { return TrainerId(record_.owner()); }
  bool IsOwner(const Trainer& trainer) const { return trainer.id.str() == record_.owner(); }
  // Changes the owner, and revokes the previous owner's lease. An empty id means nobody.
  void SetOwner(const TrainerId& trainer);
  // Returns the owner's lease, or an empty id.
  LeaseId lease() const { return LeaseId(record_.lease()); }

  // Acts on what the owner has done so far, and grants it a lease if it should have one.
  void OnOwnerStatus(const v1::CheckpointStatus& status, const std::string& node, absl::Time now);
  // Returns whether a save has failed since the last call.
  bool TakeFailure() { return std::exchange(failed_, false); }
  // Makes one of `candidates` the owner, if saves have gone clearly worse for the present one.
  void HandOver(std::span<Trainer* const> candidates);
  // Returns the owner's orders. `save_at` is a position that the job wants saved at once.
  v1::CheckpointOrders Orders(const std::optional<v1::Position>& save_at) const;

  // Returns the checkpoint that a restore should find. It has no folder if none is known.
  const v1::CheckpointRef& expected() const;
  // Returns the order for a restorer on `node`.
  v1::Restore RestoreOrder(const std::string& node) const;
  // Takes over the checkpoints that a restore on `node` has found.
  void Adopt(const v1::Restored& restored, const std::string& node, absl::Time now);
  // Records the settings that the restore has changed, which are all known once its state is
  // loaded. It is safe to repeat.
  void AdoptChanges(const v1::Restored& restored, absl::Time now);
  // Forgets what the first restore found, because there is a `newer` checkpoint on another node.
  void StartOver(const v1::CheckpointRef& newer);
  // Notes that the job goes on after `step`, so a later checkpoint is no longer of its state.
  void ContinueFrom(int64_t step);
  // record.proto explains these fields of the LedgerRecord.
  bool has_inherited() const { return record_.has_inherited(); }
  void ForgetInherited() { record_.clear_inherited(); }
  bool has_first_seen() const { return record_.has_first_seen(); }
  const v1::Sighting& first_seen() const { return record_.first_seen(); }
  void SetFirstSeen(const v1::Sighting& found) { *record_.mutable_first_seen() = found; }
  int shuffle_version() const { return record_.shuffle_version(); }
  const v1::Origin& origin() const { return record_.origin(); }
  // Returns the step at which the job ends, or 0 if that is not known.
  int64_t total_steps() const {
    return record_.total_steps() > 0 ? record_.total_steps() : definition_.total_steps();
  }

  // Returns whether the state at `position` is safe, and the owner has nothing left to do.
  bool IsSettled(const v1::Position& position) const;
  // Returns the step of the newest committed checkpoint that the job's state descends from.
  int64_t saved_step() const { return record_.saved().step(); }
  // Returns the newest marked checkpoint, or null.
  const v1::CheckpointRef* newest() const;
  // Returns newest() if the job's state descends from it, and otherwise null.
  const v1::CheckpointRef* saved() const;
  std::string PathOf(const v1::CheckpointRef& checkpoint) const;
  // Returns why the last save failed, until one succeeds.
  const std::string& error() const { return error_; }

 private:
  bool HasCommitted(const v1::Position& position) const;
  void Retire(const LeaseId& lease) { record_.add_retired(lease.str()); }
  // Retires all but the newest few checkpoints and each tag's newest.
  void RetireOld();
  // Gives up a checkpoint that could not be saved, and delays the next lease.
  void Abandon(const LeaseId& lease, const std::string& error, absl::Time now);
  void CountFailedSave(const std::string& node, bool stalled);
  v1::Provenance Provenance() const;
  // Adds what the coordinator knows of the job's fingerprint, and the trainers do not.
  void AddToFingerprint(google::protobuf::Map<std::string, std::string>& fingerprint) const;
  int64_t StallTimeoutMs() const;
  void Announce(const v1::CheckpointRef& checkpoint, absl::Time now);
  void AnnounceResume(int64_t step, const std::string& path, absl::Time now);

  const JobId job_;
  const v1::JobSpec& spec_;
  const bool fresh_;
  const JobDefinition& definition_;
  EventLog& event_log_;
  LedgerRecord& record_;

  // The fields below are not stored.
  std::string error_;
  absl::Duration retry_delay_;
  absl::Time retry_at_ = absl::InfinitePast();
  // These count the failed saves, of which a stall weighs more. A success clears its owner's count.
  std::map<TrainerId, int> failures_by_trainer_;
  std::map<std::string, int> failures_by_node_;
  bool failed_ = false;
};

}  // namespace lockstep::coordinator
