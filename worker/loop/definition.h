#pragma once

#include <cstdint>
#include <string>

#include "common/base/text.h"
#include "common/job/fingerprint.h"
#include "lockstep/run.h"
#include "worker/data/sampler.h"

// Derives a job's batching and its fingerprint from a Run's options.
namespace lockstep::engine {

// Fails the job if the options do not fit together, or do not fit the data.
Batching MakeBatching(const RunOptions& options, TrainingData data);

// Returns the warning for the first time that a batch is cut for several trainers. It is empty if
// the program has chosen how to cut.
std::string RecutWarning(const RunOptions& options);

// Returns the options in which every trainer and checkpoint of a job must agree.
JobFingerprint DescribeOptions(const RunOptions& options, const Batching& batching);

}  // namespace lockstep::engine
