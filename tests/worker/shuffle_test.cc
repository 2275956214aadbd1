#include <algorithm>
#include <array>
#include <numeric>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randperm.h>

#include "tests/support/matchers.h"
#include "worker/data/sampler.h"

namespace lockstep::engine {
namespace {

// Returns the samples of an epoch's first step under a new run's shuffle, or a computed one.
std::vector<int64_t> FirstStep(Batching batching, int64_t epoch = 0, bool computed = true) {
  batching.micro_batch = batching.global_batch;
  batching.shuffle_version = computed ? kComputedShuffle : batching.ShuffleVersionOfNewRun();
  return EpochOrder(batching, epoch).MicroBatch(0, {}, 0).indices;
}

TEST(Shuffle, Computed_HasEachSampleOnce_AtAwkwardSizes) {
  for (const int64_t size : {1, 2, 3, 255, 256, 257, 4097, 10'007}) {
    std::vector<int64_t> expected(size);
    std::iota(expected.begin(), expected.end(), 0);
    std::vector<int64_t> samples = FirstStep({.samples = size, .global_batch = size});
    std::ranges::sort(samples);
    EXPECT_EQ(samples, expected) << size;
  }
}

TEST(Shuffle, Computed_NeighboursAreIndependent_AndEachEpochAndSeedDiffers) {
  for (const int64_t size : {kLargestStoredShuffle + 1, int64_t{1'000'000'000}, int64_t{1} << 61}) {
    const Batching batching{.samples = size, .global_batch = 12'800};
    const std::vector<int64_t> samples = FirstStep(batching, 0, /*computed=*/false);
    std::array<int, 64> pairs{};
    const int64_t eighth = (size + 7) / 8;
    for (size_t i = 0; i < samples.size(); i += 2)
      ++pairs.at((samples[i] / eighth * 8) + (samples[i + 1] / eighth));
    // Each count is 100 on average, with a standard deviation of 10.
    EXPECT_THAT(pairs, testing::Each(testing::AllOf(testing::Gt(60), testing::Lt(140)))) << size;
    EXPECT_NE(FirstStep(batching, 1), samples);
    EXPECT_NE(FirstStep({.samples = size, .global_batch = 12'800, .seed = 1}), samples);
  }
}

// Checkpoints name this version, so its order may never change.
TEST(Shuffle, Computed_KeepsItsOrder) {
  EXPECT_THAT(FirstStep({.samples = 1'000'000'000, .global_batch = 3, .seed = 7}, 2),
              testing::ElementsAre(993637634, 384218765, 520665577));
}

TEST(Shuffle, NewRun_KeepsDistributedSamplersOrder_UpToTheLimit) {
  EXPECT_EQ(Batching{.samples = kLargestStoredShuffle}.ShuffleVersionOfNewRun(), kStoredShuffle);
  const at::Tensor expected = at::randperm(100, at::detail::createCPUGenerator(5));
  EXPECT_THAT(FirstStep({.samples = 100, .global_batch = 100, .seed = 3}, 2, /*computed=*/false),
              testing::ElementsAreArray(expected.const_data_ptr<int64_t>(), 100));
}

}  // namespace
}  // namespace lockstep::engine
