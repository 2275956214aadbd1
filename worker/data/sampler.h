#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "common/job/batch_sizes.h"
#include "lockstep/data.h"
#include "lockstep/v1/trainer.pb.h"
#include "worker/data/source.h"

// Decides which samples form each step and each micro-batch.
namespace lockstep::engine {

// A new run with more samples than this computes its shuffle, where a stored one would take 8 bytes
// for each. See v1::Restored.shuffle_version.
inline constexpr int64_t kLargestStoredShuffle = int64_t{1} << 24;
inline constexpr int kStoredShuffle = 0;
inline constexpr int kComputedShuffle = 1;
// This is the fingerprint's value of "shuffle" for a job that has a SampleOrder.
inline constexpr char kProgramsOrder[] = "the program's order";

// How one step is cut into micro-batches.
struct StepCut {
  bool operator==(const StepCut&) const = default;
  // Returns the place within the step of a micro-batch's first sample.
  int64_t FirstPlaceOf(int64_t index) const {
    const int64_t per_share = micro_batches / interleave;
    return (index % per_share * interleave) + (index / per_share);
  }

  int64_t micro_batches = 1;
  // The first few micro-batches of a recut step have one sample more than the rest. To spread the
  // larger ones over the trainers, micro-batches are numbered as if they were handed round-robin to
  // this many trainers.
  int64_t interleave = 1;
};

// How a job's samples fall into steps and micro-batches.
//
// - An epoch's *order* gives the sample at each *position*. It is DistributedSampler's order, a
//   computed permutation, or the user's.
// - A step takes the next `global_batch` positions, and its *offset* is its number within the
//   epoch, from 0. Nothing is padded, so an epoch's last step may be *short*. Any other is *whole*.
// - Micro-batch j of K takes the step's positions j, j + K, ..., as rank j would under DDP at world
//   size K.
// - If a resume has changed the batch size or the data, the steps are cut anew from the *origin*.
//   The rest of that epoch has a Batching of its own, whose offsets count from there.
//
// Ranks play no part in this. The number of trainers does only if the job is *recut*, which means
// that it lets K grow until the trainers can share a step evenly.
struct Batching {
  int64_t steps_per_epoch() const {
    return (samples - first_position + (drop_last ? 0 : global_batch - 1)) / global_batch;
  }
  // Returns the number of samples in an epoch's first `steps` steps.
  int64_t SamplesIn(int64_t steps) const {
    return std::min(first_position + (steps * global_batch), samples);
  }
  // Returns the number of samples in the step at `offset`.
  int64_t StepSize(int64_t offset) const { return SamplesIn(offset + 1) - SamplesIn(offset); }
  BatchSizes sizes() const { return {global_batch, global_batch / micro_batch, recut}; }
  bool IsWhole(int64_t offset) const { return StepSize(offset) == global_batch; }
  // A short step is never recut, and has no empty micro-batches.
  StepCut CutOf(int64_t offset, int trainers) const;
  int ShuffleVersionOfNewRun() const {
    return shuffle && !order && samples > kLargestStoredShuffle ? kComputedShuffle : kStoredShuffle;
  }

  // These take the origin's epoch or a later one. OfEpoch() returns the Batching for that epoch's
  // steps, and StepsBefore() counts the steps before its offset 0, up to INT64_MAX.
  Batching OfEpoch(int64_t epoch) const;
  int64_t StepsBefore(int64_t epoch) const;
  // Returns the epoch that a step lies in, or the origin's if the step lies before that.
  int64_t EpochOf(int64_t step) const;
  // Returns the origin from which to go on with a state that `earlier` has brought to `step`.
  v1::Origin OriginAfter(const Batching& earlier, int64_t epoch, int64_t step) const;

  // The number of positions in an epoch. It is 0 for a stream, which has no positions.
  int64_t samples = 0;
  int64_t global_batch = 1;
  int64_t micro_batch = 1;
  int64_t seed = 0;
  bool shuffle = true;
  bool drop_last = false;
  bool recut = false;
  // If the user's order is set, it picks from `data_size` samples.
  SampleOrder order;
  int64_t data_size = 0;
  int shuffle_version = kStoredShuffle;
  v1::Origin origin;
  // OfEpoch() sets these to the positions and the steps of the epoch that lie before the origin.
  int64_t first_position = 0;
  int64_t earlier_steps = 0;
};

// One epoch's order of samples. It is not thread-safe, but is cheap to copy for each thread.
class EpochOrder {
 public:
  EpochOrder(Batching batching, int64_t epoch);

  int64_t epoch() const { return epoch_; }
  // Returns micro-batch `index` of the step at `offset`.
  BatchIndices MicroBatch(int64_t offset, StepCut cut, int64_t index);

 private:
  void ApplyUserOrder(int64_t offset);
  int64_t SampleAt(int64_t position) const;

  Batching batching_;
  int64_t epoch_;
  // The samples from position `first_` on: all of a stored shuffle, or one step's in the user's
  // order. This is null if each sample is computed from its position.
  std::shared_ptr<const std::vector<int64_t>> samples_;
  int64_t first_ = 0;
};

}  // namespace lockstep::engine
