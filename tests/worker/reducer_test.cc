#include "worker/step/reducer.h"

#include <array>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <absl/synchronization/notification.h>

#include "lockstep/optimizers.h"
#include "tests/support/groups.h"
#include "tests/support/matchers.h"
#include "worker/step/buffers.h"

namespace lockstep::engine {
namespace {

using collective::Backend;
using collective::Group;
using test::IsOk;

// Wraps real Gloo, and notifies `completed` when its first operation has completed.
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

// Runs one backward pass on each of two trainers, and holds it up at the tensor that `forward`
// passes to its argument, until an all-reduce has finished. That can only happen if a bucket was
// sent from within the pass. The buckets follow the order that an earlier pass has shown.
using Forward = std::function<at::Tensor(const std::vector<at::Tensor>& parameters,
                                         const std::function<at::Tensor(at::Tensor)>& hold_up,
                                         bool warming_up)>;
void ExpectOverlap(const std::vector<at::Tensor>& initial, const Forward& forward) {
  std::array<absl::Notification, 2> completed;
  const auto kind = [&](int rank) {
    return collective::BackendKind{.connect = [&, rank](auto&&... setup) {
      return std::make_unique<ObservedBackend>(collective::Gloo().connect(setup...),
                                               completed[rank]);
    }};
  };
  const auto copy = [&] {
    std::vector<at::Tensor> parameters = initial;
    for (at::Tensor& parameter : parameters) parameter = parameter.clone().requires_grad_();
    return parameters;
  };
  const std::vector<at::Tensor> plain = copy();
  forward(plain, std::identity(), false).mul(3).backward();

  test::WithGroups(2, kind, [&](Group& group) {
    const std::vector<at::Tensor> parameters = copy();
    TailPacker tail_packer({}, std::ssize(parameters), 2, 0, c10::kCPU);
    Gradients gradients(parameters, c10::kCPU, {.flat = true, .tail_size = tail_packer.size()});
    gradients.Backward(forward(parameters, std::identity(), true), 1.0);
    gradients.Reconfigure(
        {.flat = true, .tail_size = tail_packer.size(), .order = gradients.ready_order()});
    gradients.Clear();

    bool overlapped = false;
    const auto hold_up = [&](at::Tensor tensor) {
      tensor.register_hook([&](const at::Tensor& /*gradient*/) {
        overlapped = completed[group.rank()].WaitForNotificationWithTimeout(absl::Seconds(60));
      });
      return tensor;
    };
    const Assignment assignment = Assignment::Even(2, 2);
    const auto reducer = MakeOverlappingReducer({gradients, tail_packer, group, assignment});
    reducer->Backward(group.rank(), forward(parameters, hold_up, false), group.rank() + 1.0);
    reducer->EndMicroBatch(group.rank());
    ASSERT_THAT(reducer->Finish(), IsOk());

    EXPECT_TRUE(overlapped);
    tail_packer.Download(gradients.tail());
    gradients.Publish(tail_packer.Read().used, 1);
    for (size_t i = 0; i < plain.size(); ++i) {
      ASSERT_EQ(parameters[i].grad().defined(), plain[i].grad().defined());
      EXPECT_TRUE(!plain[i].grad().defined() || parameters[i].grad().equal(plain[i].grad()));
    }
  });
}

// This tensor takes over 1 MiB, so it fills a first bucket.
at::Tensor Large() { return at::ones({600, 600}); }
at::Tensor Small(at::ScalarType type = at::kFloat) { return at::ones({1, 600}, type); }

TEST(OverlappingReducer, FirstBucket_IsReducedBeforeBackwardEnds) {
  ExpectOverlap({Small(), Large()}, [](const auto& p, const auto& hold_up, bool /*warming_up*/) {
    return hold_up(p[0].mul(2)).mm(p[1]).sum();
  });
}

TEST(OverlappingReducer, ParametersRegisteredInAnotherOrder_StillOverlap) {
  ExpectOverlap({Large(), Small()}, [](const auto& p, const auto& hold_up, bool /*warming_up*/) {
    return hold_up(p[1].mul(2)).mm(p[0]).sum();
  });
}

TEST(OverlappingReducer, AnotherTypeAtBothEndsOfTheModel_StillOverlaps) {
  ExpectOverlap({Small(at::kDouble), Large(), Small(at::kDouble)},
                [](const auto& p, const auto& hold_up, bool /*warming_up*/) {
                  return hold_up(p[0].to(at::kFloat)).mm(p[1]).mul(p[2]).sum();
                });
}

TEST(OverlappingReducer, ParameterThatThisStepLeavesOut_StillOverlaps) {
  ExpectOverlap({Small(), Large(), Small()},
                [](const auto& p, const auto& hold_up, bool warming_up) {
                  const at::Tensor output = hold_up(p[0].mul(2)).mm(p[1]);
                  return (warming_up ? output.mul(p[2]) : output).sum();
                });
}

// Micro-batch j's gradient is a fixed random vector. Returns the sum, which all ranks must agree
// on.
at::Tensor Reduce(std::string_view hosts, const Assignment& assignment,
                  decltype(&MakeTreeReducer) make, bool bf16_gradients = false) {
  std::vector<at::Tensor> results(hosts.size());
  test::OnHosts(hosts, [&](Group& group) {
    const at::Tensor weight = at::ones({1003}).requires_grad_();
    TailPacker tail_packer({}, 1, group.size(), 0, c10::kCPU);
    Gradients gradients({weight}, c10::kCPU,
                        {!group.connection().shares_memory, tail_packer.size()});
    const RankReport report{
        .rank = group.rank(), .requests = {.halt = group.rank() == 0}, .micro_batch_seconds = 0.1F};
    const auto reducer = make({gradients, tail_packer, group, assignment, report, bf16_gradients});
    const Share share = assignment.ShareOf(group.rank());
    for (int64_t index = share.begin; index < share.end; ++index) {
      const at::Tensor loss = weight.dot(at::randn({1003}, at::detail::createCPUGenerator(index)));
      tail_packer.Add({.value = loss}, 5'000'001);
      reducer->Backward(index, loss, 1.0);
      reducer->EndMicroBatch(index);
    }
    ASSERT_THAT(reducer->Finish(), IsOk());
    tail_packer.Download(gradients.tail());
    const StepTotals totals = tail_packer.Read();
    // This weight is larger than float32 holds exactly.
    EXPECT_EQ(totals.weight, 5'000'001.0 * assignment.micro_batches());
    EXPECT_TRUE(totals.requests.halt);
    EXPECT_EQ(totals.timings[0], 0.1F);
    gradients.Publish(totals.used, 1);
    results[group.rank()] = weight.grad();
  });
  for (const at::Tensor& result : results) EXPECT_TRUE(result.equal(results[0]));
  return results[0];
}

TEST(TreeReducer, AnyTrainersOnAnyHosts_GiveTheSameBits) {
  for (const int64_t micro_batches : {1, 3, 8, 13}) {
    const Assignment all = Assignment::Even(micro_batches, 1);
    const at::Tensor alone = Reduce("1", all, MakeTreeReducer);
    EXPECT_TRUE(alone.allclose(Reduce("1", all, MakeOverlappingReducer), 1e-5, 1e-5));
    for (const std::string_view hosts : {"11", "12", "111", "112", "11111", "12345"}) {
      EXPECT_TRUE(Reduce(hosts, Assignment::Even(micro_batches, std::ssize(hosts)), MakeTreeReducer)
                      .equal(alone))
          << hosts << " on " << micro_batches;
    }
  }
}

TEST(TreeReducer, UnevenAssignment_GivesTheSameBits) {
  const at::Tensor alone = Reduce("1", Assignment::Even(29, 1), MakeTreeReducer);
  for (const std::string_view hosts : {"111", "123"}) {
    EXPECT_TRUE(Reduce(hosts, Assignment::Balanced(29, {{9, 1, 4}}), MakeTreeReducer).equal(alone));
  }
}

TEST(OverlappingReducer, AnotherNumberOfTrainers_DiffersInRoundingOnly) {
  const at::Tensor alone = Reduce("1", Assignment::Even(13, 1), MakeOverlappingReducer);
  for (const std::string_view hosts : {"111", "112", "123"}) {
    const at::Tensor shared = Reduce(hosts, Assignment::Even(13, 3), MakeOverlappingReducer);
    EXPECT_TRUE(shared.allclose(alone, 1e-5, 1e-5));
    EXPECT_FALSE(shared.equal(alone));
  }
}

TEST(OverlappingReducer, Bf16Gradients_AreRoundedAndTheStepTotalsAreNot) {
  const at::Tensor exact = Reduce("12", Assignment::Even(4, 2), MakeOverlappingReducer);
  const at::Tensor rounded = Reduce("12", Assignment::Even(4, 2), MakeOverlappingReducer, true);
  EXPECT_TRUE(rounded.equal(rounded.to(at::kBFloat16).to(at::kFloat)));
  EXPECT_TRUE(rounded.allclose(exact, 0.01, 0.05));
}

TEST(Gradients, NotFlat_StayWhereAutogradPutThem) {
  const at::Tensor weight = at::ones({40, 40}).requires_grad_();
  const void* computed = nullptr;
  weight.register_hook([&](const at::Tensor& gradient) { computed = gradient.const_data_ptr(); });
  Gradients gradients({weight}, c10::kCPU, {.tail_size = 1});
  gradients.Backward(at::ones({3, 40}).mm(weight).sum(), 1.0);
  gradients.SealRemaining();
  EXPECT_EQ(gradients.pieces(0)[0].const_data_ptr(), computed);
}

TEST(Gradients, AutogradGivesTwoParametersOneMemory_EachIsScaledOnce) {
  const at::Tensor left = at::ones({2, 3}).requires_grad_();
  const at::Tensor right = at::ones({3, 2}).requires_grad_();
  Gradients gradients({left, right}, c10::kCPU, {.tail_size = 1});
  for (int pass = 0; pass < 2; ++pass)
    gradients.Backward(left.view(6).add(right.view(6)).mul(5).sum(), 1.0);
  gradients.SealRemaining();
  gradients.Publish({true, true}, 0.5);
  EXPECT_TRUE(left.grad().equal(at::full({2, 3}, 5.0)));
  EXPECT_TRUE(right.grad().equal(at::full({3, 2}, 5.0)));
}

TEST(Gradients, AnyTypeAndSize_NormIsThatOfAllElements) {
  for (const bool flat : {false, true}) {
    std::vector<at::Tensor> parameters;
    for (const auto type : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
      parameters.push_back(at::ones({100}, type).requires_grad_());
    }
    Gradients gradients(parameters, c10::kCPU, {.flat = flat, .tail_size = 1});
    for (const at::Tensor& parameter : parameters) gradients.Backward(parameter.sum(), 2.0);
    gradients.SealRemaining();
    EXPECT_EQ(gradients.SquaredNorm().item<float>(), 4 * 100 * 2 * 2);
  }
}

TEST(Buffers, PackedAndSummedWithZeros_KeepEveryBit) {
  const at::Tensor floats = at::full({3}, -0.0);
  floats[1] = std::numeric_limits<float>::quiet_NaN();
  floats[2] = std::numeric_limits<float>::denorm_min();
  const at::Tensor count = at::full({}, (int64_t{1} << 53) + 1, at::kLong);
  const at::Tensor bits = floats.view(at::kInt).clone();
  const at::Tensor flag = at::ones({1}, at::kBool);
  struct ThreeBuffers final : Model {
    void Refresh() override {}
    std::vector<std::string> names() const override { return {}; }
    void SetBuffer(const std::string& /*name*/, const at::Tensor& /*tensor*/) override {}
    Undo EnterEvalMode() override { return {}; }
    bool compiles() const override { return false; }
    absl::StatusOr<StateDict> Unpickle(std::string_view /*file*/) const override {
      return StateDict();
    }
    StateDict state_dict() const override { return {}; }
    void load_state_dict(const StateDict& /*state*/) override {}
    using Model::SetTensors;
  } model;
  model.SetTensors({.buffers = {{"floats", floats}, {"flag", flag}, {"count", count}}});
  const Layout layout;
  Buffers buffers(model, layout, c10::kCPU);
  buffers.Remember();
  const at::Tensor packed = buffers.Pack().add(0.0);
  floats.zero_();
  count.zero_();
  buffers.Unpack(packed);
  EXPECT_TRUE(floats.view(at::kInt).equal(bits));
  EXPECT_EQ(count.item<int64_t>(), (int64_t{1} << 53) + 1);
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
