// Tests that need one GPU. Those that need two are in tests/system/gpu/test_gpu.py.

#include <set>

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <c10/core/StreamGuard.h>

#include "tests/support/groups.h"
#include "tests/support/matchers.h"
#include "worker/collective/cuda.h"
#include "worker/collective/nccl.h"
#include "worker/collective/streams.h"
#include "worker/data/prefetcher.h"
#include "worker/state/digest.h"
#include "worker/state/state.h"
#include "worker/step/gradients.h"
#include "worker/step/work_timer.h"

namespace lockstep {
namespace {

using collective::Operation;

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!at::hasCUDA()) GTEST_SKIP() << "needs a GPU and the CUDA toolchain";
  }
};

TEST(RealNccl, WithoutAGpu_LoadsAndFailsToConnectWithACudaError) {
  if (!collective::HasCudaBuild() || at::hasCUDA())
    GTEST_SKIP() << "needs CUDA's libraries and no GPU";
  const absl::StatusOr<collective::nccl::Api> api = collective::NcclOfPyTorch();
  ASSERT_THAT(api, test::IsOk());
  EXPECT_THAT(api->version, testing::MatchesRegex("2\\.[0-9]+\\.[0-9]+"));
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  collective::BackendKind kind =
      collective::Nccl(*api, c10::kCPU, [] { return collective::NcclStream(); });
  kind.needs_vote = false;
  test::MemoryStores stores;
  collective::Group group(kind, stores.Open(), {0, 2, "127.0.0.1"});
  EXPECT_THAT(group.Wait(), test::FailsWith("unhandled cuda error"));
  EXPECT_THAT(collective::SelectGpu({c10::kCUDA, 0}), test::FailsWith("pass --device cpu"));
  EXPECT_TRUE(collective::Group::AwaitCleanUp(absl::Seconds(60)));
}

// A Group of one needs no backend, so this drives the backend itself.
TEST_F(Gpu, NcclBackend_OneRank_RunsEachCollectiveAndAborts) {
  const collective::BackendKind kind = collective::BackendFor({c10::kCUDA, 0}).value();
  const c10::StreamGuard side_stream(collective::SideStream(kind.device));
  test::MemoryStores stores;
  const auto backend = kind.connect(stores.Open(), {0, 1, "127.0.0.1"});
  const at::Tensor input = at::arange(1000, at::TensorOptions(kind.device).dtype(at::kFloat));
  for (const Operation& operation :
       {Operation::AllReduce(input.clone()), Operation::Broadcast(input.clone(), 0),
        Operation{.kind = Operation::Kind::kAllGather, .output = input.mul(0), .input = input},
        Operation{Operation::Kind::kAllToAll, input.mul(0), input, 0, {1000}, {1000}}}) {
    while (!backend->Ready()) std::this_thread::yield();
    for (const auto poll = backend->Start(operation, [] {}); !poll();) std::this_thread::yield();
    EXPECT_TRUE(operation.output.equal(input));
  }
  backend->Abort();
}

TEST_F(Gpu, NcclGroup_PeerNeverComes_AbortEndsTheWait) {
  test::MemoryStores stores;
  collective::BackendKind kind = collective::BackendFor({c10::kCUDA, 0}).value();
  kind.needs_vote = false;  // Otherwise it would wait for the peer before reaching NCCL.
  collective::Group group(kind, stores.Open(), {0, 2, "127.0.0.1"});
  group.Start(Operation::AllReduce(at::zeros({8}, kind.device)));
  // Rank 0 publishes NCCL's id under this key just before it initialises.
  ASSERT_THAT(stores.Open()->Get({"lockstep/nccl/0"}, absl::Seconds(60)), test::IsOk());
  group.Abort();
  EXPECT_TRUE(absl::IsCancelled(group.Wait()));
  EXPECT_TRUE(collective::Group::AwaitCleanUp(absl::Seconds(60)));
}

// Keeps the current stream busy for long enough that a missing wait shows.
void Delay() {
  const at::Tensor matrix = at::zeros({8192, 8192}, c10::Device(c10::kCUDA, 0));
  matrix.mm(matrix).mm(matrix);
}

TEST_F(Gpu, Gradients_OneIsMadeOnASideStream_TheBucketWaitsForIt) {
  const c10::Device gpu(c10::kCUDA, 0);
  const at::Tensor first = at::ones({8}, gpu).requires_grad_();
  const at::Tensor on_main = at::ones({1 << 18}, gpu).requires_grad_();
  const at::Tensor on_side = at::ones({8}, gpu).requires_grad_();
  const c10::Stream main = collective::CurrentStream(gpu);
  const c10::Stream side = collective::SideStream(gpu);
  at::Tensor loss = first.sum().add(on_main.sum());
  at::Tensor branch;
  {
    collective::QueueBehind(collective::RecordEvent(main), side);
    const c10::StreamGuard guard(side);
    const at::Tensor hidden = on_side.mul(7);
    hidden.register_hook([](const at::Tensor& /*gradient*/) { Delay(); });
    branch = hidden.sum();
  }
  collective::QueueBehind(collective::RecordEvent(side), main);
  engine::Gradients gradients({first, on_main, on_side}, gpu, {.flat = true, .tail_size = 1});
  at::Tensor sent;
  gradients.Backward(loss.add(branch), 1.0,
                     [&](size_t bucket) { sent = gradients.pieces(bucket)[0].clone(); });
  EXPECT_EQ(sent.sum().item<float>(), (7 * 8) + (1 << 18));
}

TEST_F(Gpu, Snapshot_StateChangesRightAfterwards_HoldsTheOldValues) {
  struct OneTensor final : Stateful {
    StateDict state_dict() const override { return {{"values", values}}; }
    void load_state_dict(const StateDict& /*state*/) override {}
    at::Tensor values = at::ones({1 << 26}, at::TensorOptions(at::kCUDA).dtype(at::kByte));
  } model, optimizer;
  engine::State state;
  state.Add(checkpoint::kModelPart, model);
  state.Add(engine::kOptimizerPart, optimizer);
  Delay();
  const engine::Snapshot snapshot = state.TakeSnapshot();
  model.values.zero_();
  state.AwaitSnapshot();
  optimizer.values.zero_();
  snapshot.copied->synchronize();
  for (const auto& [part, views] : snapshot.parts) {
    EXPECT_EQ(std::ranges::count(views.at(0).bytes, 1), 1 << 26) << part;
  }
}

TEST_F(Gpu, Digest_AnyChangeInAnyChunk_Shows) {
  const c10::Device gpu(c10::kCUDA, 0);
  engine::Digester digester(gpu);
  const auto digest = [&](const at::Tensor& values) {
    return digester.Digest({at::ones({3}, at::TensorOptions(gpu).dtype(at::kByte)), values})
        .item<int64_t>();
  };
  const at::Tensor values = at::arange(10'000'001, at::TensorOptions(gpu).dtype(at::kDouble));
  EXPECT_EQ(digest(values), digest(values.clone()));
  std::set<int64_t> digests{digest(values), digest(values.neg()), digest(values.flip(0))};
  for (const int64_t index : {1, 512, 5'000'000, 10'000'000}) {
    const at::Tensor changed = values.clone();
    changed[index].neg_();
    digests.insert(digest(changed));
  }
  EXPECT_THAT(digests, testing::SizeIs(7));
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
    return next < 50 ? std::optional(engine::BatchIndices{{next++}, {0}}) : std::nullopt;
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
