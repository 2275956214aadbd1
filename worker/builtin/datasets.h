#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/base/text.h"
#include "common/job/fingerprint.h"
#include "lockstep/data.h"
#include "lockstep/v1/job.pb.h"

// The data sets of the built-in trainer, which it reads from the files that a job names.
namespace lockstep::builtin {

// One split of a job's data. Its batches are {inputs, targets}. A target is a class number, or a
// row of floats with each class's probability.
struct Split {
  std::unique_ptr<Dataset> dataset;
  // The shape of one sample's inputs.
  std::vector<int64_t> sample_shape;
  // Describes the files' contents by job key. Paths are left out, so that a job's folder can be
  // moved.
  JobFingerprint fingerprint;
  // These say what is suspicious about the files, though they can be trained on.
  std::vector<std::string> warnings;
};

// Reads and checks the split that the job has under `key`.
absl::StatusOr<Split> LoadSplit(const v1::SplitSpec& spec, const std::string& key,
                                const v1::JobSpec& job);

}  // namespace lockstep::builtin
