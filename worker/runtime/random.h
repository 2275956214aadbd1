#pragma once

#include <cstdint>

#include <c10/core/Device.h>

#include "worker/runtime/undo.h"

// A job's random numbers follow from its seed and from the place in the job that draws them. The
// rank is never part of that, so it does not matter which trainer gets the work.
namespace lockstep::engine {

// The kinds of places that draw random numbers. Each has a stream of its own. The values go into
// the seeds, so their order must stay as it is.
enum class RandomUse : uint8_t {
  kMicroBatch,
  kStepBody,
  kBeforeSteps,
  kAfterSteps,
  kEvaluation,
  kSample,
  kEvaluatedSample,
  kOrder,
  kGlobalLoss
};

// Returns the seed of one place, which `major` and `minor` number, such as a step and a
// micro-batch.
uint64_t SeedFor(int64_t seed, RandomUse use, int64_t major, int64_t minor = 0);

// Seeds torch's generators for the CPU and for `device`.
void SeedRandom(c10::Device device, uint64_t seed);

// Returns what puts those generators back as they are now.
[[nodiscard]] Undo RememberRandom(c10::Device device);

}  // namespace lockstep::engine
