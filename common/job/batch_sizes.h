#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "lockstep/v1/job.pb.h"

namespace lockstep {

// How the samples of a whole step are cut for a number of trainers.
struct BatchSizes {
  // Of a completed job for the built-in trainer.
  static BatchSizes Of(const v1::JobSpec& spec);

  // The micro-batches that the step has on that many trainers. A recut step has the next multiple
  // of their number, so that all get the same work and none a larger micro-batch than the job's.
  // But it leaves no sample alone, which BatchNorm could not train on.
  int64_t CutFor(int trainers) const;

  // The fewest trainers whose step is as short as that of `available` ones.
  int UsefulTrainers(int available) const;

  // For the user, if whole micro-batches leave some of `slots` unused and smaller ones would not.
  std::optional<std::string> Advise(int slots) const;

  int64_t global_batch = 1;
  // As the job gives them.
  int64_t micro_batches = 1;
  bool recut = false;
};

}  // namespace lockstep
