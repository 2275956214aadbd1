// These tests run the C++ API's loop in a program that has no worker.

#include <cstdlib>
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

class PlainProgram : public testing::Test {
 protected:
  struct Ones final : Dataset {
    int64_t size() const override { return 8; }
    Batch get(std::span<const int64_t> indices,
              std::span<const uint64_t> /*seeds*/) const override {
      return {at::ones({std::ssize(indices), 1})};
    }
  };

  // Such a program writes its checkpoints below the current folder.
  PlainProgram() { std::filesystem::current_path(folder_.path()); }
  ~PlainProgram() override { std::filesystem::current_path(previous_folder_); }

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

TEST_F(PlainProgram, ResumedWithAnotherRate_IsToldThatTheCheckpointsHolds) {
  for ([[maybe_unused]] const Step& step : Steps()) optimizer_.step();
  setenv("LOCKSTEP_RESUME_FROM", std::filesystem::directory_iterator("checkpoints")->path().c_str(),
         1);
  setenv("LOCKSTEP_ALLOW_CHANGES", "1", 1);
  torch::optim::SGD slower(model_->parameters(), 0.01);
  lockstep::Run resumed(*model_, slower, data_, {.global_batch = 4});
  const auto loss = [this](const Batch& batch) { return Loss{model_(batch[0]).mean()}; };
  testing::internal::CaptureStderr();
  for (const Epoch& epoch : resumed.epochs(2)) {
    EXPECT_EQ(resumed.total_steps(), 6);
    for ([[maybe_unused]] const Step& step : epoch.steps(loss)) slower.step();
  }
  unsetenv("LOCKSTEP_RESUME_FROM");
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::HasSubstr("lr is the checkpoint's 0.1, not the program's 0.01"));
}

// The loss function throws in the second step, and the program catches that beside its range.
using LossThatThrows = PlainProgram;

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
