#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include <absl/time/time.h>

#include "coordinator/core/job/event_log.h"
#include "coordinator/core/job/trainer.h"
#include "coordinator/record.pb.h"

namespace lockstep::coordinator {

// Whether `name` can only mean a folder directly within the job's checkpoint folder.
bool IsFolderName(std::string_view name);

// Decides who may write a job's next checkpoint, which checkpoints count, and which are removed.
// The coordinator never touches the folder: the owner, one of the trainers, does as it is told.
//
//   lease granted -> written -> committed -> marked -> retired -> pruned
//
// A lease that is lost before its commit goes straight to retired.
class CheckpointLedger {
 public:
  // Works on `job`'s ledger. Both arguments must outlive it.
  CheckpointLedger(JobRecord& job, EventLog& journal)
      : job_(job), record_(*job.mutable_ledger()), event_log_(journal) {}

  const std::string& owner() const { return record_.owner(); }
  // Revokes the previous owner's lease. Empty means nobody.
  void SetOwner(const std::string& trainer);

  // Acts on what the owner has done so far, and grants it a lease if it should have one.
  void Follow(const v1::CheckpointStatus& status, const std::string& node, absl::Time now);
  // Whether a save has failed since the last call.
  bool TakeFailure() { return std::exchange(failed_, false); }
  // Makes one of `candidates` the owner, if saves have gone clearly worse for the present one.
  void HandOver(std::span<Trainer* const> candidates);
  v1::CheckpointOrders Orders(const std::optional<v1::Position>& save_at) const;

  // The checkpoint that a restore should find. It has no folder if none is known.
  const v1::CheckpointRef& expected() const;
  // For a restorer on `node`.
  v1::Restore RestoreOrder(const std::string& node) const;
  // Returns since when restores have been failing on `node`, which is `now` the first time.
  absl::Time NoteRestoreError(const std::string& node, absl::Time now) {
    return restore_errors_.try_emplace(node, now).first->second;
  }
  bool HadRestoreError(const std::string& node) const { return restore_errors_.contains(node); }
  // Forgets what the first restore found, since there is a `newer` checkpoint elsewhere.
  void StartOver(const v1::CheckpointRef& newer);
  // Takes over the checkpoints that a restore found.
  void Adopt(const v1::Restored& restored, const std::string& node, absl::Time now);
  // The job goes on after `step`, so a later checkpoint is no longer of its state.
  void ContinueFrom(int64_t step);

  // Whether the state at `position` is safe, and the owner has nothing left to do.
  bool Settled(const v1::Position& position) const;
  // The steps in the newest committed checkpoint that the job's state descends from.
  int64_t saved_step() const { return record_.saved().step(); }
  // The newest marked checkpoint, or null.
  const v1::CheckpointRef* newest() const;
  // The same if the job's state descends from it, and otherwise null.
  const v1::CheckpointRef* saved() const;
  std::string PathOf(const v1::CheckpointRef& checkpoint) const;
  // Why the last save failed, until one succeeds.
  const std::string& error() const { return error_; }

 private:
  bool HasCommitted(const v1::Position& position) const;
  void Retire(const std::string& lease);
  // Keeps the newest few, and each tag's newest.
  void RetireOld();
  void Abandon(const std::string& lease, const std::string& error, absl::Time now);
  void Blame(const std::string& node, bool stalled);
  v1::Provenance Provenance() const;
  int64_t StallTimeoutMs() const;
  void Announce(const v1::CheckpointRef& checkpoint, absl::Time now);

  const JobRecord& job_;
  LedgerRecord& record_;
  EventLog& event_log_;
  std::string error_;
  absl::Duration retry_delay_;
  absl::Time retry_at_ = absl::InfinitePast();
  // These count the failed saves, of which a stall weighs more. A success clears its owner's.
  std::map<std::string, int> failures_by_trainer_;
  std::map<std::string, int> failures_by_node_;
  bool failed_ = false;
  std::map<std::string, absl::Time> restore_errors_;
};

}  // namespace lockstep::coordinator
