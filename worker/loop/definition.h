#pragma once

#include <cstdint>
#include <string>

#include "common/base/text.h"
#include "lockstep/run.h"
#include "worker/data/sampler.h"

// What a Run's options make of a job.
namespace lockstep::engine {

// Refuses options that do not fit together, or do not fit data of this size.
Batching MakeBatching(const RunOptions& options, int64_t data_size);

// What the user is told when a batch is first cut. It is empty if the program has chosen the cut.
std::string WarningOfCut(const RunOptions& options);

// What a trainer or a checkpoint must agree in.
JobFingerprint DescribeOptions(const RunOptions& options, const Batching& batching);

}  // namespace lockstep::engine
