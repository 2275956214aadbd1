#include <atomic>
#include <vector>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>

#include "tests/support/groups.h"
#include "tests/support/matchers.h"
#include "worker/collective/host_memory.h"

namespace lockstep::collective {
namespace {

using test::IsOk;

// This length is over two chunks of any type, and is not a multiple of any block size.
constexpr int64_t kLength = HostMemory::kAreaBytes + 1237;

// Returns small whole numbers, which every type adds exactly.
at::Tensor Pattern(int64_t factor, at::ScalarType type = at::kFloat) {
  return at::arange(kLength).remainder(11).mul(factor).to(type);
}

TEST(SharedMemory, PiecesOfEveryTypeAndAwkwardLengths_AreSummed) {
  for (const std::string_view hosts : {"11", "111", "11111"}) {
    test::OnHosts(hosts, [](Group& group) {
      ASSERT_TRUE(group.connection().shares_memory);
      const Bracketing order = Bracketing::InRankOrder(group.size());
      for (const at::ScalarType type : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
        const Pieces pieces =
            Pattern(group.rank() + 1, type).split_with_sizes({1, 0, 77, kLength - 81, 3, 0});
        const Pieces lone{at::ones({1}, type)};
        group.Start(Operation::InMemory({{pieces}, pieces, order}));
        group.Start(Operation::InMemory({{lone}, lone, order}));
        ASSERT_THAT(group.Wait(), IsOk());
        EXPECT_TRUE(at::cat(pieces).equal(Pattern(group.size() * (group.size() + 1) / 2, type)));
        EXPECT_EQ(lone[0].item<double>(), group.size());
      }
    });
  }
}

// Wraps real Gloo, and counts the members that all-reduce through it.
class CountingBackend final : public Backend {
 public:
  CountingBackend(std::unique_ptr<Backend> real, std::atomic<int>& count)
      : real_(std::move(real)), count_(count) {}

  Poll Start(const Operation& operation, const std::function<void()>& wake) override {
    if (operation.kind == Operation::Kind::kAllReduce) ++count_;
    return real_->Start(operation, wake);
  }
  void Abort() override { real_->Abort(); }

 private:
  std::unique_ptr<Backend> real_;
  std::atomic<int>& count_;
};

struct Outcome {
  int through_gloo = 0;
  std::vector<std::string> warnings;
};

// The ranks from `cramped_from` on have no folder for shared memory.
Outcome AllReduceOn(std::string_view hosts, int cramped_from = 99) {
  std::atomic<int> count = 0;
  std::vector<std::string> warnings(hosts.size());
  const BackendKind counting{.connect = [&](auto&&... setup) {
    return std::make_unique<CountingBackend>(Gloo().connect(setup...), count);
  }};
  const auto kind = [&](int rank) {
    return WithSharedMemory(counting, rank < cramped_from ? "/dev/shm" : "/nowhere");
  };
  test::WithGroups(hosts, kind, [&](Group& group) {
    const at::Tensor sum = Pattern(group.rank() + 1);
    const at::Tensor copy = at::full({3}, group.rank() * 1.0);
    group.Start(Operation::AllReduce(sum));
    group.Start(Operation::Broadcast(copy, 1));
    ASSERT_THAT(group.Wait(), IsOk());
    EXPECT_TRUE(sum.equal(Pattern(group.size() * (group.size() + 1) / 2))) << hosts;
    EXPECT_TRUE(copy.equal(at::ones({3})));
    warnings[group.rank()] = group.connection().warning;
  });
  std::erase(warnings, "");
  return {count, warnings};
}

TEST(SharedMemory, AllReduce_UsesGlooOnlyBetweenHosts) {
  EXPECT_EQ(AllReduceOn("111").through_gloo, 0);
  EXPECT_EQ(AllReduceOn("123").through_gloo, 3);
  EXPECT_EQ(AllReduceOn("1122").through_gloo, 2);
  EXPECT_EQ(AllReduceOn("211312").through_gloo, 3);
}

TEST(SharedMemory, OneHostHasNone_ItsMembersUseGlooAndOneSaysWhy) {
  const Outcome outcome = AllReduceOn("11222", /*cramped_from=*/2);
  EXPECT_EQ(outcome.through_gloo, 4);
  EXPECT_THAT(outcome.warnings, testing::ElementsAre(testing::HasSubstr("KiB in /nowhere")));
}

TEST(SharedMemory, PeerAbortsInsteadOfComing_AllOnItsHostFail) {
  for (const std::string_view hosts : {"111", "1112"}) {
    for (const int aborter : {0, 2}) {
      std::atomic<int> connected = 0;
      test::OnHosts(hosts, [&](Group& group) {
        ++connected;
        while (connected < group.size()) std::this_thread::yield();
        if (group.rank() == aborter) group.Abort();
        group.Start(Operation::AllReduce(Pattern(1)));
        EXPECT_FALSE(group.Wait().ok());
      });
      EXPECT_TRUE(Group::AwaitCleanUp(absl::ZeroDuration()));
    }
  }
}

}  // namespace
}  // namespace lockstep::collective
