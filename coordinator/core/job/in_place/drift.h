#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include <absl/time/time.h>

#include "coordinator/core/job/trainer.h"

// These functions compare the hashes that a job's members, given oldest first, report of their
// states. Members have *drifted* if their states differ after the same step.
namespace lockstep::coordinator {

struct Drift {
  // The states had taken this many steps.
  int64_t step = 0;
  // This tells the user whose states differ, in what, and since when at the latest.
  std::string description;
};

std::optional<Drift> FindDrift(std::span<Trainer* const> members);

// Returns whether every member that can has hashed the state which `owner` has saved at `position`,
// or a later one. Unless FindDrift() objects, they then agree on it. A member that has waited for
// longer than `stall_after` is not expected to get there.
bool IsCompared(const v1::Position& position, const Trainer& owner,
                std::span<Trainer* const> members, absl::Duration stall_after);

}  // namespace lockstep::coordinator
