#pragma once

#include <optional>
#include <set>
#include <string>

#include <absl/status/statusor.h>

#include "checkpoint/store.h"

// This file keeps a checkpoint folder to one live job. A coordinator does so among its own jobs, as
// far as their paths show. The trainers catch the other cases: on one machine by a lock, and
// between machines by the checkpoints that appear in the folder.
namespace lockstep::checkpoint {

// Locks `dir` for `job` until this process ends or claims another folder. Returns false if a
// process of another job on this machine has locked it. Where the system has no such locks, every
// claim succeeds.
bool ClaimFolder(const std::string& dir, const std::string& job);

// Detects a rival: a job that began to use the folder before this one, and still saves there. The
// class is an immutable value, so that a call which the StorageWatchdog may abandon can own a copy.
class RivalWatch {
 public:
  // Notes the checkpoints that the folder already holds, which are no sign of a live job.
  static absl::StatusOr<RivalWatch> Begin(const Store& store);

  // Returns a checkpoint that a rival has saved since Begin(), if there is one. `job` is this job,
  // which began to use the folder at `start_time`.
  absl::StatusOr<std::optional<FolderName>> Find(const Store& store, const std::string& job,
                                                 double start_time) const;

 private:
  std::set<std::string> old_leases_;
};

}  // namespace lockstep::checkpoint
