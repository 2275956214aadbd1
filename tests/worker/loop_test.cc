// These tests run the C++ API's loop in a program that has no worker.

#include <filesystem>
#include <stdexcept>
#include <utility>

#include <ATen/ops/ones.h>
#include <gmock/gmock.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include "lockstep/process.h"
#include "lockstep/run.h"
#include "tests/support/matchers.h"

namespace lockstep {
namespace {

// The loss function throws in the second step, and the program catches that beside its range.
class LossThatThrows : public testing::Test {
 protected:
  struct Ones final : Dataset {
    int64_t size() const override { return 8; }
    Batch get(std::span<const int64_t> indices,
              std::span<const uint64_t> /*seeds*/) const override {
      return {at::ones({std::ssize(indices), 1})};
    }
  };

  // Such a program writes its checkpoints below the current folder.
  LossThatThrows() { std::filesystem::current_path(folder_.path()); }
  ~LossThatThrows() override { std::filesystem::current_path(previous_folder_); }

  Range<Step> Steps() {
    const auto loss = [this](const Batch& batch) {
      if (std::exchange(throws_, false)) throw std::runtime_error("a passing error");
      return Loss{model_(batch[0]).mean()};
    };
    return run_.steps(loss, 4);
  }

  void FailInSecondStep(Range<Step>::Iterator step) {
    throws_ = true;
    EXPECT_THROW(++step, std::runtime_error);
  }

  const std::filesystem::path previous_folder_ = std::filesystem::current_path();
  const test::TemporaryFolder folder_;
  bool throws_ = false;
  const Ones data_;
  torch::nn::Linear model_{1, 1};
  torch::optim::SGD optimizer_{model_->parameters(), 0.1};
  lockstep::Run run_{*model_, optimizer_, data_, {.global_batch = 2}};
};

TEST_F(LossThatThrows, ProgramAsksAgain_IsRefused) {
  Range<Step> steps = Steps();
  Range<Step>::Iterator step = steps.begin();
  FailInSecondStep(step);
  EXPECT_THAT([&] { ++step; },
              testing::ThrowsMessage<Error>(testing::HasSubstr("cannot go on after an exception")));
}

TEST_F(LossThatThrows, ProgramLeavesTheRange_SavesNothing) {
  {
    Range<Step> steps = Steps();
    FailInSecondStep(steps.begin());
  }
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder_.path())) {
    EXPECT_NE(entry.path().filename(), "COMMITTED");
  }
}

}  // namespace
}  // namespace lockstep
