#pragma once

#include <optional>

#include <absl/status/statusor.h>

#include "checkpoint/store.h"
#include "lockstep/v1/trainer.pb.h"

namespace lockstep::engine {

struct Restoration {
  // All but its epoch, which is for the loop to say.
  v1::Restored report;
  // Absent if the job starts from its initial state.
  std::optional<checkpoint::Checkpoint> checkpoint;
  // Where that state's weights come from, if the job has an `init_from`.
  std::optional<checkpoint::Checkpoint> donor;
  // This node does not have Restore.expected, so nothing was read.
  bool lacking = false;
};

// Finds the checkpoint that a job with this definition continues from. An error is for the user to
// resolve: it never means that starting over would be right. Unavailable is worth another try.
absl::StatusOr<Restoration> FindCheckpoint(const v1::Restore& order, const Facts& definition);

// See TrainerStatus.sees.
v1::Sighting LookAround();

}  // namespace lockstep::engine
