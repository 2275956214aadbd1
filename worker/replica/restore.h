#pragma once

#include <cstdint>
#include <optional>

#include <absl/status/statusor.h>

#include "checkpoint/store.h"
#include "lockstep/v1/trainer.pb.h"

namespace lockstep::engine {

// What the program that restores is about to do.
struct JobPlan {
  int64_t total_steps = INT64_MAX;
  int64_t last_epoch = INT64_MAX;
  // A run that begins now takes this; see v1::Restored.shuffle_version.
  int shuffle_version = 0;
};

struct Restoration {
  // All but its epoch, which is for the loop to say.
  v1::Restored report;
  // Absent if the job starts from its initial state.
  std::optional<checkpoint::Checkpoint> checkpoint;
  // Where that state's weights come from, if the job has an `init_from`.
  std::optional<checkpoint::Checkpoint> donor;
  // This node does not have Restore.expected, so nothing was read.
  bool lacking = false;
  // The checkpoint leaves nothing to train.
  bool at_end = false;
};

// Finds the checkpoint that a job with this definition continues from. An error is for the user to
// resolve: it never means that starting over would be right. Unavailable is worth another try.
absl::StatusOr<Restoration> FindCheckpoint(const v1::Restore& order,
                                           const JobFingerprint& definition,
                                           const JobPlan& plan = {});

// See TrainerStatus.sees. It also claims the checkpoint folder for this trainer's job, if it is
// free.
v1::Sighting LookAround();

}  // namespace lockstep::engine
