#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace lockstep::engine {

// A half-open range of micro-batch numbers.
struct Share {
  bool empty() const { return begin == end; }

  int64_t begin = 0;
  int64_t end = 0;
};

// The micro-batches, out of `count`, that `rank` computes. The shares are consecutive and differ by
// at most one; rank 0 always has the first.
inline Share ShareOf(int64_t count, int rank, int world_size) {
  const auto boundary = [&](int64_t before) {
    return ((before * count) + world_size - 1) / world_size;
  };
  return {boundary(rank), boundary(rank + 1)};
}

// How a job's samples fall into steps and micro-batches. Ranks play no part in that.
//
// An epoch's order is DistributedSampler's. A step takes the next `global_batch` positions of it,
// and micro-batch j of K takes positions j, j + K, ... of those, as rank j would under DDP at world
// size K. Nothing is padded, so an epoch's last step may be short.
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
  // The micro-batches of that step that are not empty.
  int64_t MicroBatches(int64_t offset) const {
    const int64_t count = global_batch / micro_batch;
    return StepSize(offset) < count ? StepSize(offset) : count;
  }

  int64_t samples = 0;
  int64_t global_batch = 1;
  int64_t micro_batch = 1;
  int64_t seed = 0;
  bool shuffle = true;
  bool drop_last = false;
};

// One epoch's order. Immutable, and cheap to copy.
class EpochOrder {
 public:
  EpochOrder(const Batching& batching, int64_t epoch);

  int64_t epoch() const { return epoch_; }
  // The samples of micro-batch `index` in the epoch's step `offset`.
  std::vector<int64_t> MicroBatch(int64_t offset, int64_t index) const;

 private:
  Batching batching_;
  int64_t epoch_;
  // Null without shuffling.
  std::shared_ptr<const std::vector<int64_t>> permutation_;
};

}  // namespace lockstep::engine
