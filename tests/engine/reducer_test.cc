#include "worker/engine/reducer.h"

#include <array>
#include <set>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <absl/synchronization/notification.h>

#include "lockstep/optimizers.h"
#include "tests/support/groups.h"
#include "tests/support/matchers.h"
#include "worker/engine/buffers.h"
#include "worker/engine/sampler.h"

namespace lockstep::engine {
namespace {

using collective::Backend;
using collective::Group;
using test::IsOk;

// Real Gloo, which also says when its first operation has completed.
class ObservedBackend final : public Backend {
 public:
  ObservedBackend(std::unique_ptr<Backend> real, absl::Notification& completed)
      : real_(std::move(real)), completed_(completed) {}

  Poll Start(const collective::Operation& operation, const std::function<void()>& wake) override {
    return [this, poll = real_->Start(operation, wake)] {
      if (!poll()) return false;
      if (!completed_.HasBeenNotified()) completed_.Notify();
      return true;
    };
  }
  void Abort() override { real_->Abort(); }

 private:
  std::unique_ptr<Backend> real_;
  absl::Notification& completed_;
};

// The backward pass is held up halfway until an all-reduce has finished. That can only happen if
// the first bucket was sent from within the pass.
TEST(OverlappingReducer, FirstBucket_IsReducedBeforeBackwardEnds) {
  std::array<absl::Notification, 2> completed;
  const auto kind = [&](int rank) {
    return collective::BackendKind{.connect = [&, rank](auto&&... setup) {
      return std::make_unique<ObservedBackend>(collective::Gloo().connect(setup...),
                                               completed[rank]);
    }};
  };
  test::WithGroups(2, kind, [&](Group& group) {
    const at::Tensor early = at::ones({1, 600}).requires_grad_();
    const at::Tensor late = at::ones({600, 600}).requires_grad_();  // Over 1 MiB, so a bucket.
    Tally tally({}, 2, 0, c10::kCPU);
    Gradients gradients({early, late}, tally.size(), c10::kCPU);
    ASSERT_EQ(gradients.buckets().size(), 2);

    bool overlapped = false;
    const at::Tensor hidden = early.mul(group.rank() + 1);
    hidden.register_hook([&](const at::Tensor& /*gradient*/) {
      EXPECT_FALSE(early.grad().defined());
      overlapped = completed[group.rank()].WaitForNotificationWithTimeout(absl::Seconds(60));
    });
    const auto reducer = MakeOverlappingReducer({gradients, tally, group, 2, false});
    reducer->Backward(group.rank(), hidden.mm(late).sum(), 1);
    reducer->EndMicroBatch(group.rank());
    ASSERT_THAT(reducer->Finish(), IsOk());

    EXPECT_TRUE(overlapped);
    gradients.Publish(tally.Read(gradients.tail()).used, 1);
    EXPECT_TRUE(late.grad().equal(at::full({600, 600}, 3.0)));
    EXPECT_TRUE(early.grad().equal(at::full({1, 600}, 1800.0)));
  });
}

// Micro-batch j's gradient is a fixed random vector. Returns the sum that rank 0 gets.
at::Tensor Reduce(int trainers, int64_t micro_batches, decltype(&MakeTreeReducer) make) {
  std::vector<at::Tensor> results(trainers);
  test::WithGlooGroups(trainers, [&](Group& group) {
    const at::Tensor weight = at::ones({1003}).requires_grad_();
    Tally tally({}, 1, 0, c10::kCPU);
    Gradients gradients({weight}, tally.size(), c10::kCPU);
    const auto reducer = make({gradients, tally, group, micro_batches, /*halt=*/group.rank() == 0});
    const Share share = ShareOf(micro_batches, group.rank(), trainers);
    for (int64_t index = share.begin; index < share.end; ++index) {
      const at::Tensor loss = weight.dot(at::randn({1003}, at::detail::createCPUGenerator(index)));
      tally.Add({.value = loss}, 5'000'001);
      reducer->Backward(index, loss, 1);
      reducer->EndMicroBatch(index);
    }
    ASSERT_THAT(reducer->Finish(), IsOk());
    const Totals totals = tally.Read(gradients.tail());
    EXPECT_EQ(totals.weight, 5'000'001.0 * micro_batches);  // More than float32 holds exactly.
    EXPECT_TRUE(totals.halt);
    gradients.Publish(totals.used, 1);
    results[group.rank()] = weight.grad();
  });
  for (const at::Tensor& result : results) EXPECT_TRUE(result.equal(results[0]));
  return results[0];
}

TEST(TreeReducer, AnyNumberOfTrainers_GivesTheSameBits) {
  for (const int64_t micro_batches : {1, 3, 8, 13}) {
    const at::Tensor alone = Reduce(1, micro_batches, MakeTreeReducer);
    EXPECT_TRUE(alone.allclose(Reduce(1, micro_batches, MakeOverlappingReducer), 1e-5, 1e-5));
    for (const int trainers : {2, 3, 5}) {
      EXPECT_TRUE(Reduce(trainers, micro_batches, MakeTreeReducer).equal(alone))
          << trainers << " on " << micro_batches;
    }
  }
}

TEST(OverlappingReducer, AnotherNumberOfTrainers_DiffersInRoundingOnly) {
  const at::Tensor alone = Reduce(1, 13, MakeOverlappingReducer);
  const at::Tensor shared = Reduce(3, 13, MakeOverlappingReducer);
  EXPECT_TRUE(shared.allclose(alone, 1e-5, 1e-5));
  EXPECT_FALSE(shared.equal(alone));
}

TEST(Buffers, PackedAndSummedWithZeros_KeepEveryBit) {
  const at::Tensor floats = at::full({3}, -0.0);
  floats[1] = std::numeric_limits<float>::quiet_NaN();
  floats[2] = std::numeric_limits<float>::denorm_min();
  const at::Tensor count = at::full({}, (int64_t{1} << 53) + 1, at::kLong);
  const at::Tensor bits = floats.view(at::kInt).clone();
  const at::Tensor flag = at::ones({1}, at::kBool);
  Buffers buffers([&] { return std::vector{floats, flag, count}; });
  const at::Tensor packed = buffers.Pack().add(0.0);
  floats.zero_();
  count.zero_();
  buffers.Unpack(packed);
  EXPECT_TRUE(floats.view(at::kInt).equal(bits));
  EXPECT_EQ(count.item<int64_t>(), (int64_t{1} << 53) + 1);
}

TEST(Sampler, AwkwardSizes_EverySampleIsDealtOnce) {
  for (const int64_t samples : {1, 11, 12, 25, 100}) {
    for (const int trainers : {1, 2, 3, 7}) {
      const Batching batching{.samples = samples, .global_batch = 12, .micro_batch = 4};
      EpochOrder order(batching, 3);
      std::multiset<int64_t> seen;
      for (int64_t offset = 0; offset < batching.steps_per_epoch(); ++offset) {
        for (int rank = 0; rank < trainers; ++rank) {
          const Share share = ShareOf(batching.MicroBatches(offset), rank, trainers);
          for (int64_t index = share.begin; index < share.end; ++index) {
            const std::vector<int64_t> batch = order.MicroBatch(offset, index).indices;
            EXPECT_FALSE(batch.empty());
            seen.insert(batch.begin(), batch.end());
          }
        }
      }
      EXPECT_EQ(seen.size(), samples);
      for (int64_t sample = 0; sample < samples; ++sample) EXPECT_EQ(seen.count(sample), 1);
    }
  }
}

TEST(Schedule, WarmUpThenCosine_HasTheTextbookValues) {
  const Schedule schedule{.lr = 1, .warmup_steps = 4, .cosine_until = 14, .min_lr = 0.2};
  EXPECT_DOUBLE_EQ(schedule.at(1), 0.25);
  EXPECT_DOUBLE_EQ(schedule.at(4), 1);
  EXPECT_DOUBLE_EQ(schedule.at(5), 1);
  EXPECT_DOUBLE_EQ(schedule.at(10), 0.6);
  EXPECT_DOUBLE_EQ(schedule.at(15), 0.2);
  EXPECT_DOUBLE_EQ(Schedule{.lr = 3}.at(1000), 3);
}

}  // namespace
}  // namespace lockstep::engine
