#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include <c10/core/Device.h>

#include "common/base/text.h"

// Settings of the whole process, and of libtorch within it.
namespace lockstep::engine {

// Tells the coordinator that the job cannot go on, and throws lockstep::Error.
[[noreturn]] void FailJob(const std::string& message);

// Sets up the process for training.
void PrepareProcess(c10::Device device, bool reproducible);

// The places in a job that draw random numbers. Each has a stream of its own.
enum class RandomUse : uint8_t {
  kMicroBatch,
  kStepBody,
  kBeforeSteps,
  kAfterSteps,
  kEvaluation,
  kSample,
  kEvaluatedSample,
  kOrder
};

// Follows from the job's seed and a place in the job. The rank is never part of that, so it does
// not matter which trainer gets the work.
uint64_t SeedFor(int64_t seed, RandomUse use, int64_t major, int64_t minor = 0);

// Seeds torch's generators.
void SeedRandom(c10::Device device, uint64_t seed);

// Undoes a change. Hold it in an absl::Cleanup.
using Undo = std::function<void()>;

// Makes FailJob() on this thread only throw.
[[nodiscard]] Undo KeepRefusalsHere();

// Returns what puts torch's generators back as they are now.
[[nodiscard]] Undo RememberRandom(c10::Device device);

// Turns on bfloat16 autocast for this thread, if `enabled`.
[[nodiscard]] Undo EnterAutocast(c10::Device device, bool enabled);

}  // namespace lockstep::engine
