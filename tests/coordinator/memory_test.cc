// The coordinator lets go of predictions that no trainer can ask for any more.

#include <malloc.h>

#include "tests/coordinator/scenario.h"
#include "tests/support/matchers.h"

namespace lockstep::coordinator {
namespace {

constexpr int64_t kPredictionBytes = 1 << 20;

class Predictions : public testing::Test, public Scenario {
 protected:
  void SetUp() override {
    AddNode("a", 1);
    Submit(1, 1);
    StartAll();
    before_ = Allocated();
    Evaluate(/*call=*/0, /*batches=*/16);
    if (Allocated() == 0) GTEST_SKIP() << "a sanitizer has replaced malloc";
    ASSERT_EQ(HeldBatches(), 16);
  }

  void Evaluate(int call, int batches) {
    Report(1, [&](v1::TrainerStatus& status) {
      v1::EvaluationStatus& evaluation = *status.mutable_evaluation();
      evaluation.mutable_key()->set_section(v1::SECTION_AFTER_STEPS);
      evaluation.mutable_key()->set_call(call);
      evaluation.set_batches(batches);
      for (int index = 0; index < batches; ++index) {
        v1::BatchResult& result = *evaluation.add_results();
        result.set_index(index);
        result.set_predictions(std::string(kPredictionBytes, 'p'));
      }
    });
    Report(1, [](v1::TrainerStatus& status) { delete status.release_evaluation(); });
  }

  int64_t HeldBatches() const { return (Allocated() - before_) / kPredictionBytes; }

 private:
  static int64_t Allocated() {
// mallinfo2() would need glibc 2.33.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    const struct mallinfo heap = mallinfo();
#pragma GCC diagnostic pop
    return int64_t{heap.uordblks} + heap.hblkhd;
  }

  int64_t before_ = 0;
};

TEST_F(Predictions, JobEnds_AreFreed) {
  job().Cancel(/*at_once=*/true, now());
  Advance();
  EXPECT_EQ(HeldBatches(), 0);
}

TEST_F(Predictions, JobIsPaused_AreFreed) {
  ASSERT_THAT(job().Pause(now()), test::IsOk());
  Halt(1, 0);
  Advance();
  ASSERT_EQ(job().Describe(now()).state(), v1::JOB_STATE_PAUSED);
  EXPECT_EQ(HeldBatches(), 0);
}

TEST_F(Predictions, ManyEvaluationsOfOneStep_GoWithTheirScores) {
  for (int call = 1; call <= 70; ++call) Evaluate(call, /*batches=*/1);
  EXPECT_EQ(HeldBatches(), job().record().evaluations_size());
}

}  // namespace
}  // namespace lockstep::coordinator
