#include <algorithm>
#include <numeric>
#include <vector>

#include <gmock/gmock.h>

#include "common/job/batch_sizes.h"
#include "worker/data/sampler.h"
#include "worker/step/micro_batch_balancer.h"

namespace lockstep::engine {
namespace {

using testing::ElementsAre;

// Returns each rank's micro-batches in one step.
std::vector<std::vector<BatchIndices>> AssignStep(const Batching& batching, int64_t offset,
                                                  int trainers) {
  EpochOrder order(batching, 3);
  const StepCut cut = batching.CutOf(offset, trainers);
  const Assignment assignment = Assignment::Even(cut.micro_batches, trainers);
  std::vector<std::vector<BatchIndices>> by_rank(trainers);
  for (int rank = 0; rank < trainers; ++rank) {
    for (int64_t index = assignment.ShareOf(rank).begin; index < assignment.ShareOf(rank).end;
         ++index) {
      by_rank[rank].push_back(order.MicroBatch(offset, cut, index));
    }
  }
  return by_rank;
}

// Returns each sample with the seed of its augmentation, sorted.
std::vector<std::pair<int64_t, uint64_t>> SamplesOf(
    const std::vector<std::vector<BatchIndices>>& by_rank) {
  std::vector<std::pair<int64_t, uint64_t>> samples;
  for (const auto& share : by_rank) {
    for (const BatchIndices& selection : share) {
      EXPECT_FALSE(selection.indices.empty());
      for (size_t i = 0; i < selection.indices.size(); ++i)
        samples.emplace_back(selection.indices[i], selection.seeds[i]);
    }
  }
  std::ranges::sort(samples);
  return samples;
}

TEST(Sampler, AwkwardSizes_EverySampleIsAssignedOnceAndInTheSameStep) {
  for (const int64_t samples : {1, 11, 12, 25, 100}) {
    for (const bool recut : {false, true}) {
      const Batching batching{
          .samples = samples, .global_batch = 12, .micro_batch = 4, .recut = recut};
      std::vector<int64_t> seen;
      for (int64_t offset = 0; offset < batching.steps_per_epoch(); ++offset) {
        const auto alone = SamplesOf(AssignStep(batching, offset, 1));
        for (const auto& [sample, seed] : alone) seen.push_back(sample);
        for (const int trainers : {2, 3, 5, 7})
          EXPECT_EQ(SamplesOf(AssignStep(batching, offset, trainers)), alone);
      }
      std::vector<int64_t> all(samples);
      std::iota(all.begin(), all.end(), 0);
      EXPECT_THAT(seen, testing::UnorderedElementsAreArray(all));
    }
  }
}

TEST(Sampler, Recut_BusiestTrainerIsWithinOneSampleOfEven) {
  const Batching batching{.samples = 256, .global_batch = 256, .micro_batch = 32, .recut = true};
  for (int trainers = 1; trainers <= 128; ++trainers) {
    for (const auto& share : AssignStep(batching, 0, trainers)) {
      int64_t samples = 0;
      for (const BatchIndices& selection : share) {
        EXPECT_THAT(selection.indices.size(), testing::AllOf(testing::Ge(2), testing::Le(32)));
        samples += std::ssize(selection.indices);
      }
      EXPECT_LT(samples, (256.0 / trainers) + 1) << trainers;
    }
  }
}

TEST(BatchSizes, WholeMicroBatches_OnlySomeNumbersOfTrainersAreUseful) {
  std::vector<int> whole;
  for (int slots = 0; slots <= 9; ++slots)
    whole.push_back(BatchSizes{256, 8}.UsefulTrainers(slots));
  EXPECT_THAT(whole, ElementsAre(0, 1, 2, 3, 4, 4, 4, 4, 8, 8));
  EXPECT_EQ((BatchSizes{256, 8, true}.UsefulTrainers(7)), 7);
  EXPECT_EQ((BatchSizes{256, 8, true}.UsefulTrainers(1000)), 128);
  EXPECT_EQ((BatchSizes{8, 8, true}.UsefulTrainers(7)), 4);
}

TEST(BatchSizes, Advice_NamesTheLargestMicroBatchThatIsNearlyEven) {
  EXPECT_THAT((BatchSizes{256, 8}.Advise(7)),
              testing::Optional(testing::EndsWith(
                  "micro_batch 8 the busiest trainer would have 40 samples instead of 64")));
  EXPECT_EQ((BatchSizes{256, 8}.Advise(4)), std::nullopt);
  EXPECT_EQ((BatchSizes{256, 8, true}.Advise(7)), std::nullopt);
  EXPECT_EQ((BatchSizes{8, 8}.Advise(7)), std::nullopt);
}

std::vector<int64_t> SharesAfter(MicroBatchBalancer& balancer, int steps,
                                 const std::vector<float>& timings) {
  for (int step = 0; step < steps; ++step) balancer.Learn(timings);
  std::vector<int64_t> shares(timings.size());
  for (int rank = 0; int64_t& share : shares) share = balancer.assignment().ShareOf(rank++).size();
  return shares;
}

TEST(MicroBatchBalancer, TrainerSlowsDownAndRecovers_WorkFollows) {
  MicroBatchBalancer balancer(16, 2);
  EXPECT_THAT(SharesAfter(balancer, 2, {0.1, 0.3}), ElementsAre(8, 8));
  EXPECT_THAT(SharesAfter(balancer, 1, {0.1, 0.3}), ElementsAre(12, 4));
  EXPECT_NEAR(balancer.SpeedOf(1), 1.0 / 3, 1e-6);
  EXPECT_THAT(SharesAfter(balancer, 6, {0.1, 0.1}), ElementsAre(8, 8));
}

TEST(MicroBatchBalancer, SmallDifferencesShortStepsAndMissingTimings_MoveNothing) {
  MicroBatchBalancer balancer(64, 2);
  EXPECT_THAT(SharesAfter(balancer, 30, {0.1, 0.108}), ElementsAre(32, 32));
  EXPECT_THAT(SharesAfter(balancer, 30, {0.1, 0}), ElementsAre(32, 32));
  EXPECT_THAT(SharesAfter(balancer, 30, {1e-5, 1e-4}), ElementsAre(32, 32));
}

TEST(MicroBatchBalancer, HopelessTrainer_KeepsOneMicroBatch) {
  MicroBatchBalancer balancer(9, 3);
  EXPECT_THAT(SharesAfter(balancer, 3, {100, 1, 1}), ElementsAre(1, 4, 4));
}

}  // namespace
}  // namespace lockstep::engine
