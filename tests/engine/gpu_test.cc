// What one GPU can show. system/test_gpu.py has what takes two.

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "tests/support/groups.h"
#include "tests/support/matchers.h"
#include "worker/engine/prefetcher.h"
#include "worker/engine/work_timer.h"

namespace lockstep {
namespace {

using collective::Operation;

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!at::hasCUDA()) GTEST_SKIP() << "needs a GPU and the CUDA toolchain";
  }
};

// A Group of one needs no backend, so this drives the backend itself.
TEST_F(Gpu, NcclBackend_OneRank_RunsEachCollectiveAndAborts) {
  const collective::BackendKind kind = collective::Nccl({c10::kCUDA, 0});
  test::MemoryStores stores;
  const auto backend = kind.connect(stores.Open(), {0, 1, "127.0.0.1"});
  const at::Tensor input = at::arange(1000, at::TensorOptions(kind.device).dtype(at::kFloat));
  for (const Operation& operation :
       {Operation::AllReduce(input.clone()), Operation::Broadcast(input.clone(), 0),
        Operation{.kind = Operation::Kind::kAllGather, .output = input.mul(0), .input = input},
        Operation{Operation::Kind::kAllToAll, input.mul(0), input, 0, {1000}, {1000}}}) {
    for (const auto poll = backend->Start(operation, [] {}); !poll();) std::this_thread::yield();
    EXPECT_TRUE(operation.output.equal(input));
  }
  backend->Abort();
}

TEST_F(Gpu, NcclGroup_PeerNeverComes_AbortEndsTheWait) {
  test::MemoryStores stores;
  collective::BackendKind kind = collective::Nccl({c10::kCUDA, 0});
  kind.needs_vote = false;  // Or it would wait for the peer before it came to NCCL.
  setenv("TORCH_NCCL_NONBLOCKING_TIMEOUT", "5", 1);
  collective::Group group(kind, stores.Open(), {0, 2, "127.0.0.1"});
  group.Start(Operation::AllReduce(at::zeros({8}, kind.device)));
  // Rank 0 publishes NCCL's id under this key just before it initialises.
  ASSERT_THAT(stores.Open()->Get({"0"}, absl::Seconds(60)), test::IsOk());
  group.Abort();
  EXPECT_TRUE(absl::IsCancelled(group.Wait()));
  EXPECT_TRUE(collective::Group::AwaitCleanUp(absl::Seconds(60)));
}

TEST_F(Gpu, WorkTimer_KernelsOutlastTheirLaunch_TakesTheDevicesTime) {
  const at::Tensor matrix = at::zeros({8192, 8192}, c10::Device(c10::kCUDA, 0));
  matrix.mm(matrix).cpu();
  engine::WorkTimer timer(matrix.device());
  timer.Start();
  const at::Tensor product = matrix.mm(matrix).mm(matrix);
  timer.Stop();
  product[0].cpu();
  EXPECT_GT(timer.lag(), absl::ZeroDuration());
  EXPECT_GT(timer.elapsed(), timer.lag());
}

TEST_F(Gpu, Prefetcher_SideStream_DeliversEachBatchWhole) {
  class Numbered final : public Dataset {
    int64_t size() const override { return 50; }
    Batch get(std::span<const int64_t> indices,
              std::span<const uint64_t> /*seeds*/) const override {
      return {at::full({1 << 22}, indices[0], at::kInt)};
    }
  };
  const Numbered data;
  engine::Prefetcher prefetcher(data, c10::Device(c10::kCUDA, 0), [next = int64_t{0}]() mutable {
    return next < 50 ? std::optional(engine::Picks{{next++}, {0}}) : std::nullopt;
  });
  std::vector<at::Tensor> checks;
  for (int index = 0; index < 50; ++index) {
    const at::Tensor batch = std::any_cast<Batch>(prefetcher.Next().batch)[0];
    ASSERT_TRUE(batch.is_cuda());
    checks.push_back(batch.eq(index).all());
  }
  for (const at::Tensor& check : checks) EXPECT_TRUE(check.item<bool>());
}

}  // namespace
}  // namespace lockstep
