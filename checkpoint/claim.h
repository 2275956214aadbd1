#pragma once

#include <optional>
#include <set>
#include <string>

#include <absl/status/statusor.h>

#include "checkpoint/store.h"

// Keeps a checkpoint folder to one live job. A coordinator sees to that among its own jobs, as far
// as their paths show. The trainers catch the rest: by a lock on one machine, and between machines
// by the checkpoints that appear.
namespace lockstep::checkpoint {

// Locks `dir` for `job` until this process ends or claims another. Returns false if a process of
// another job on this machine has it. Where the system has no such locks, every claim succeeds.
bool ClaimFolder(const std::string& dir, const std::string& job);

// Notices a job that took up the folder earlier than this one and still saves there. It is a value,
// so that a call which may be left behind can have its own.
class RivalWatch {
 public:
  // What the folder holds now is no sign of a live job.
  static absl::StatusOr<RivalWatch> Begin(const Store& store);

  // Returns a checkpoint that such a job has saved since. `job` took up the folder at `start_time`.
  absl::StatusOr<std::optional<FolderName>> Find(const Store& store, const std::string& job,
                                                 double start_time) const;

 private:
  std::set<std::string> old_leases_;
};

}  // namespace lockstep::checkpoint
