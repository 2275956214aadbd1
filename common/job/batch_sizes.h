#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "lockstep/v1/job.pb.h"

namespace lockstep {

// BatchSizes decides how many micro-batches a whole step has for a number of trainers, and how many
// trainers a job can use. The coordinator and the trainers share it, so that they agree.
struct BatchSizes {
  // Returns the sizes of a job for the built-in trainer. CompleteJobSpec() must have accepted
  // `spec`.
  static BatchSizes Of(const v1::JobSpec& spec);

  // Returns the number of micro-batches in a step on that many trainers. A recut step has the next
  // multiple of `trainers`, so that all get the same work and no micro-batch is larger than the
  // job's. Recutting never makes a micro-batch of one sample, which BatchNorm could not train on.
  int64_t CutFor(int trainers) const;

  // Returns the fewest trainers whose step is as short as that of `available` trainers.
  int UsefulTrainers(int available) const;

  // Returns advice for the user if the job's micro-batches leave some of `slots` unused and smaller
  // ones would not.
  std::optional<std::string> Advise(int slots) const;

  int64_t global_batch = 1;
  // This is the number of micro-batches in a step that is not recut.
  int64_t micro_batches = 1;
  bool recut = false;
};

}  // namespace lockstep
