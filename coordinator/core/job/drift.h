#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include <absl/functional/function_ref.h>

#include "coordinator/core/job/trainer.h"

// Compares what a job's members, given oldest first, say about their states.
namespace lockstep::coordinator {

struct Drift {
  // The steps that the states had taken.
  int64_t step = 0;
  // Whose states differ, in what, and since when at the latest.
  std::string description;
};

std::optional<Drift> FindDrift(std::span<Trainer* const> members);

// Whether every member that can has summed up the state which `owner` has saved at `position`, or
// a later one. Unless FindDrift() objects, they agree on it then.
bool IsCompared(const v1::Position& position, const Trainer& owner,
                std::span<Trainer* const> members,
                absl::FunctionRef<bool(const Trainer&)> stands_still);

}  // namespace lockstep::coordinator
