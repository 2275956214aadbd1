#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include <absl/status/statusor.h>

#include "checkpoint/storage_watchdog.h"
#include "checkpoint/store.h"
#include "common/job/fingerprint.h"
#include "lockstep/v1/trainer.pb.h"
#include "worker/replica/initial_weights.h"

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
  // A stream sets this, since its length is no one number. It returns whether this job may go
  // further than the job that wrote a checkpoint.
  std::function<bool(const checkpoint::Checkpoint&)> is_longer_than;
  // The program has code of its own between the epochs, and does not just count steps.
  bool has_epochs = true;
  // The fields above hold if the steps are cut from this origin.
  v1::Origin origin;
  // If this is set, it returns the plan for a job that resumes from the checkpoint.
  std::function<JobPlan(const checkpoint::Manifest&)> going_on_from;
  // With its present batch size and data, the run would have needed this many times as many steps
  // to come as far as the checkpoint. It is 1 if the job's length is given in steps.
  double stretch = 1;
};

// What a program needs to know to make its own settings hold over those of a checkpoint.
struct Resumption {
  // These are the checkpoint's values of the fingerprint's entries that have changed.
  JobFingerprint earlier_values;
  int64_t epoch = 0;
  // This is JobPlan::stretch.
  double stretch = 1;
};

// What a job continues from.
struct Restoration {
  // The report lacks only its epoch, which is for the Replica to say.
  v1::Restored report;
  // There is no checkpoint if the job starts from its initial state.
  std::optional<checkpoint::Checkpoint> checkpoint;
  // That state takes its weights from this file, if the job names one.
  std::optional<WeightsFile> init_from;
  // This is present if the job may change the checkpoint's settings.
  std::optional<Resumption> resumption;
  // The checkpoint has all the steps of its epoch.
  bool ends_epoch = false;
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

// Returns the fingerprint of the checkpoint that the job is likely to resume from, so that a
// program can take over a default that it chose when the run began. The result is empty if this
// node can read no such checkpoint. A wrong guess does no harm, as the restore compares
// fingerprints.
JobFingerprint PeekAtStoredFingerprint();

}  // namespace lockstep::engine
