#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include <absl/status/statusor.h>

#include "checkpoint/storage_watchdog.h"
#include "checkpoint/store.h"
#include "common/job/fingerprint.h"
#include "lockstep/v1/trainer.pb.h"

namespace lockstep::engine {

// What the program that restores a job is about to do.
struct JobPlan {
  // This is INT64_MAX if only the job's stream can tell.
  int64_t total_steps = INT64_MAX;
  int64_t last_epoch = INT64_MAX;
  // A run that begins now shuffles in this way; see v1::Restored.shuffle_version.
  int shuffle_version = 0;
  // Returns whether a checkpoint has all the steps of its epoch.
  std::function<bool(const checkpoint::Checkpoint&)> ends_epoch = [](const auto&) { return false; };
  // The program has code of its own between the epochs, and does not just count steps.
  bool has_epochs = true;
};

// What a job continues from.
struct Restoration {
  // The report lacks only its epoch, which is for the Replica to say.
  v1::Restored report;
  // There is no checkpoint if the job starts from its initial state.
  std::optional<checkpoint::Checkpoint> checkpoint;
  // That state takes its weights from this checkpoint, if the job names one.
  std::optional<checkpoint::Checkpoint> init_from;
  // This node does not have Restore.expected, so nothing was read.
  bool lacking = false;
  // The checkpoint leaves nothing to train.
  bool at_end = false;
};

// Finds and reads the checkpoint that a job continues from, in one attempt or several. It is not
// thread-safe.
class CheckpointFinder {
 public:
  // Unavailable is worth another attempt. Any other error is for the user to resolve: it never
  // means that starting over would be right.
  absl::StatusOr<Restoration> Find(const v1::Restore& order, const JobFingerprint& fingerprint,
                                   const JobPlan& plan = {});

 private:
  checkpoint::StorageWatchdog watchdog_{/*most_stuck=*/4};
  std::optional<absl::Time> first_attempt_;
};

// Returns the newest checkpoint in this node's copy of the job's folder, by which the coordinator
// tells whether the nodes share that folder. It also claims the folder for the job, if it is free.
v1::Sighting InspectCheckpointFolder();

// Returns the fingerprint of the newest checkpoint in the job's folder, so that a program can take
// over a default that it chose when the run began. The result is empty if the job is fresh, or if
// this node can read no checkpoint. A wrong guess does no harm, as the restore compares
// fingerprints.
JobFingerprint PeekAtStoredFingerprint();

}  // namespace lockstep::engine
