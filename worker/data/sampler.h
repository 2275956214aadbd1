#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "common/job/batch_sizes.h"
#include "lockstep/data.h"
#include "worker/data/source.h"

namespace lockstep::engine {

// A new run with more samples than this computes its shuffle, where a stored one would take 8 bytes
// for each. See v1::Restored.shuffle_version.
inline constexpr int64_t kLargestStoredShuffle = int64_t{1} << 24;
inline constexpr int kStoredShuffle = 0;
inline constexpr int kComputedShuffle = 1;

// A step's micro-batches.
struct Cut {
  bool operator==(const Cut&) const = default;

  int64_t count = 1;
  // The first few micro-batches of a recut step have one sample more. To spread those, they are
  // numbered as if dealt in turn to this many trainers.
  int64_t hands = 1;
};

// How a job's samples fall into steps and micro-batches. Ranks play no part in that, and
// their number only if the step is recut.
//
// An epoch's order is DistributedSampler's, a computed permutation, or the user's. A step takes the
// next `global_batch` positions of it, and micro-batch j of K takes positions j, j + K, ... of
// those, as rank j would under DDP at world size K. Nothing is padded, so an epoch's last step may
// be short.
struct Batching {
  int64_t steps_per_epoch() const {
    return (samples + (drop_last ? 0 : global_batch - 1)) / global_batch;
  }
  // The samples in an epoch's first `steps` steps.
  int64_t SamplesIn(int64_t steps) const {
    return steps * global_batch < samples ? steps * global_batch : samples;
  }
  // The samples of an epoch's step `offset`, which counts from 0.
  int64_t StepSize(int64_t offset) const { return SamplesIn(offset + 1) - SamplesIn(offset); }
  BatchSizes sizes() const { return {global_batch, global_batch / micro_batch, recut}; }
  bool IsWhole(int64_t offset) const { return StepSize(offset) == global_batch; }
  // A short step is never recut, and has no empty micro-batches.
  Cut CutOf(int64_t offset, int trainers) const;
  int ShuffleVersionOfNewRun() const {
    return shuffle && !order && samples > kLargestStoredShuffle ? kComputedShuffle : kStoredShuffle;
  }

  // The positions in an epoch.
  int64_t samples = 0;
  int64_t global_batch = 1;
  int64_t micro_batch = 1;
  int64_t seed = 0;
  bool shuffle = true;
  bool drop_last = false;
  bool recut = false;
  // If set, it picks from `data_size` samples.
  SampleOrder order;
  int64_t data_size = 0;
  int shuffle_version = kStoredShuffle;
};

// One epoch's order. It is cheap to copy, and each thread needs a copy of its own.
class EpochOrder {
 public:
  EpochOrder(Batching batching, int64_t epoch);

  int64_t epoch() const { return epoch_; }
  // Micro-batch `index` of the epoch's step `offset`.
  Picks MicroBatch(int64_t offset, Cut cut, int64_t index);

 private:
  void AskUser(int64_t offset);
  int64_t SampleAt(int64_t position) const;

  Batching batching_;
  int64_t epoch_;
  // The samples from position `first_` on: all of a stored shuffle, or one step's in the user's
  // order. Null if each follows from its position.
  std::shared_ptr<const std::vector<int64_t>> samples_;
  int64_t first_ = 0;
};

}  // namespace lockstep::engine
