#include "worker/data/sampler.h"

#include <algorithm>
#include <bit>
#include <new>
#include <numeric>
#include <utility>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/randperm.h>
#include <absl/log/absl_check.h>
#include <absl/strings/str_cat.h>

#include "worker/runtime/failure.h"
#include "worker/runtime/random.h"

namespace lockstep::engine {
namespace {

// Returns the sample at `position` of a computed shuffle. A Feistel network permutes all numbers of
// an even count of bits. Repeating it until the result is below `size` gives a permutation of
// `size` numbers, and takes at most four passes on average. Any change to the results needs a new
// shuffle version.
int64_t Permute(int64_t position, int64_t size, int64_t seed, int64_t epoch) {
  constexpr uint64_t kRounds = 8;
  const uint64_t half_bits = (std::bit_width(static_cast<uint64_t>(size - 1)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  auto value = static_cast<uint64_t>(position);
  do {
    uint64_t left = value >> half_bits;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      const auto input = static_cast<int64_t>((right * kRounds) + round);
      left = std::exchange(right, left ^ (SeedFor(seed, RandomUse::kOrder, epoch, input) & mask));
    }
    value = (left << half_bits) | right;
  } while (std::cmp_greater_equal(value, size));
  return static_cast<int64_t>(value);
}

}  // namespace

StepCut Batching::CutOf(int64_t offset, int trainers) const {
  const int64_t given = sizes().micro_batches;
  if (!IsWhole(offset)) return {.micro_batches = std::min(given, StepSize(offset))};
  const int64_t count = sizes().CutFor(trainers);
  return {.micro_batches = count,
          .interleave = count != given && count % trainers == 0 ? trainers : 1};
}

Batching Batching::OfEpoch(int64_t epoch) const {
  Batching rest = *this;
  if (epoch == origin.epoch()) {
    rest.first_position = std::min(origin.samples(), samples);
    rest.earlier_steps = origin.step() - origin.epoch_step();
  }
  return rest;
}

int64_t Batching::StepsBefore(int64_t epoch) const {
  if (epoch <= origin.epoch()) return origin.step();
  const int64_t after_rest = origin.step() + OfEpoch(origin.epoch()).steps_per_epoch();
  int64_t steps = 0;
  const bool overflows =
      __builtin_mul_overflow(epoch - origin.epoch() - 1, steps_per_epoch(), &steps) ||
      __builtin_add_overflow(steps, after_rest, &steps);
  return overflows ? INT64_MAX : steps;
}

int64_t Batching::EpochOf(int64_t step) const {
  const int64_t beyond = step - StepsBefore(origin.epoch() + 1);
  return beyond <= 0 ? origin.epoch() : origin.epoch() + 1 + ((beyond - 1) / steps_per_epoch());
}

v1::Origin Batching::OriginAfter(const Batching& earlier, int64_t epoch, int64_t step) const {
  if (earlier.samples == samples && earlier.global_batch == global_batch &&
      earlier.drop_last == drop_last) {
    return earlier.origin;
  }
  const Batching then = earlier.OfEpoch(epoch);
  const int64_t done = step - earlier.StepsBefore(epoch);
  Batching now = *this;
  now.origin.set_step(step);
  now.origin.set_epoch(epoch);
  now.origin.set_samples(then.SamplesIn(done));
  now.origin.set_epoch_step(step - done - then.earlier_steps);
  // An epoch that has had all its steps stays over, though there may be samples for more now.
  if (done == then.steps_per_epoch() && now.OfEpoch(epoch).steps_per_epoch() > 0) {
    now.origin.set_samples(samples);
  }
  return now.origin;
}

EpochOrder::EpochOrder(Batching batching, int64_t epoch)
    : batching_(std::move(batching)), epoch_(epoch) {
  if (batching_.order || !batching_.shuffle || batching_.shuffle_version == kComputedShuffle)
    return;
  auto permutation = std::make_shared<std::vector<int64_t>>();
  try {
    permutation->resize(batching_.samples);
  } catch (const std::bad_alloc&) {
    if (batching_.samples <= kLargestStoredShuffle) throw;
    FailJob(absl::StrCat(
        "there is no memory for the order of ", batching_.samples,
        " samples, which is stored if the run or its coordinator is of the first release; "
        "upgrade the coordinator, and start a new run with --fresh and init_from"));
  }
  at::Tensor view = at::from_blob(permutation->data(), {batching_.samples}, at::kLong);
  const uint64_t seed = static_cast<uint64_t>(batching_.seed) + static_cast<uint64_t>(epoch);
  at::randperm_out(view, batching_.samples, at::detail::createCPUGenerator(seed));
  samples_ = std::move(permutation);
}

// Every trainer asks the user's order for the whole step, so the answer cannot depend on the
// assignment of micro-batches.
void EpochOrder::ApplyUserOrder(int64_t offset) {
  const int64_t first = batching_.SamplesIn(offset);
  if (samples_ != nullptr && first_ == first) return;
  std::vector<int64_t> positions(batching_.StepSize(offset));
  std::iota(positions.begin(), positions.end(), first);
  // The seeds of successive steps are consecutive. torch's generator takes only 32 bits of a seed,
  // so random seeds would collide and repeat whole steps of a long job.
  const uint64_t seed =
      SeedFor(batching_.seed, RandomUse::kOrder, epoch_) + batching_.earlier_steps + offset;
  std::vector<int64_t> samples = batching_.order(epoch_, positions, seed);
  if (samples.size() != positions.size()) {
    FailJob(absl::StrCat("the order gave ", samples.size(), " indices for ", positions.size(),
                         " positions; give one for each"));
  }
  for (const int64_t sample : samples) {
    if (sample < 0 || sample >= batching_.data_size) {
      FailJob(absl::StrCat("the order gave the index ", sample, ", but the data set's are 0 to ",
                           batching_.data_size - 1));
    }
  }
  samples_ = std::make_shared<const std::vector<int64_t>>(std::move(samples));
  first_ = first;
}

int64_t EpochOrder::SampleAt(int64_t position) const {
  if (samples_ != nullptr) return (*samples_)[position - first_];
  return batching_.shuffle ? Permute(position, batching_.samples, batching_.seed, epoch_)
                           : position;
}

BatchIndices EpochOrder::MicroBatch(int64_t offset, StepCut cut, int64_t index) {
  ABSL_CHECK(0 <= index && index < cut.micro_batches) << index << " of " << cut.micro_batches;
  ABSL_CHECK_EQ(cut.micro_batches % cut.interleave, 0);
  if (batching_.order) ApplyUserOrder(offset);
  const int64_t first = batching_.SamplesIn(offset) + cut.FirstPlaceOf(index);
  const int64_t end = batching_.SamplesIn(offset + 1);
  BatchIndices selection;
  for (int64_t position = first; position < end; position += cut.micro_batches) {
    selection.indices.push_back(SampleAt(position));
    selection.seeds.push_back(SeedFor(batching_.seed, RandomUse::kSample, epoch_, position));
  }
  return selection;
}

}  // namespace lockstep::engine
