// These tests cover what follows when the members' states differ.

#include <csignal>

#include "tests/coordinator/scenario.h"
#include "tests/support/matchers.h"

namespace lockstep::coordinator {
namespace {

class Drifting : public testing::Test, public Scenario {
 protected:
  Drifting() {
    for (const char* node : {"a", "b", "c"}) AddNode(node, 1);
    Submit(1, 3);
    StartAll();
  }

  void Compare(int trainer, int64_t step, uint64_t optimizer = 1) {
    Report(trainer, [&](v1::TrainerStatus& status) {
      status.mutable_digest()->mutable_position()->set_step(step);
      (*status.mutable_digest()->mutable_pieces())["the model"] = 1;
      (*status.mutable_digest()->mutable_pieces())["the optimizer"] = optimizer;
      status.set_state_hash(std::to_string(optimizer));
    });
  }

  bool IsCommitted() { return !Orders(1).checkpoints().mark().empty(); }
  std::string Warning() { return Events(v1::Event::kWarning).at(0).warning().message(); }
};

TEST_F(Drifting, Checkpoint_WaitsForEveryMembersDigest_EvenThroughARestart) {
  for (const int trainer : {1, 2, 3}) Compare(trainer, 1);
  Compare(1, 10);
  Compare(2, 10);
  WriteCheckpoint(1, 10);
  RestartCoordinator();
  EXPECT_FALSE(IsCommitted());
  Compare(3, 10);
  EXPECT_TRUE(IsCommitted());
}

TEST_F(Drifting, Checkpoint_OneDigestDiffers_IsGivenUpWithAllTrainers) {
  Compare(1, 10, /*optimizer=*/2);
  const std::string lease = Orders(1).checkpoints().lease();
  WriteCheckpoint(1, 10);
  Compare(2, 10);
  EXPECT_THAT(Warning(), testing::HasSubstr("in the optimizer; the job goes back"));
  EXPECT_THAT(job().record().ledger().retired(), testing::Contains(lease));
  for (const int trainer : {1, 2, 3}) EXPECT_TRUE(Orders(trainer).dismissed());
}

TEST_F(Drifting, PlannedChange_OneDigestDiffers_NoGenerationBegins) {
  DrainNode("c");
  for (const int trainer : {1, 2}) {
    Compare(trainer, 10);
    Halt(trainer, 10);
  }
  Compare(3, 10, /*optimizer=*/2);
  EXPECT_THAT(Warning(), testing::HasSubstr("the state of rank 2 on c"));
  EXPECT_THAT(Events(v1::Event::kGeneration), testing::SizeIs(1));
}

TEST_F(Drifting, Barrier_HashesOfTheFirstReleaseDiffer_NobodyPasses) {
  ReachBarrier(2, 10);
  ReachBarrier(3, 10);
  ReachBarrier(1, 10, "odd");
  EXPECT_THAT(Warning(), testing::HasSubstr("the state of rank 0 on a"));
  EXPECT_TRUE(Orders(2).dismissed());
}

TEST_F(Drifting, SaveAfterAFailure_TheSurvivorsAreAskedForDigests) {
  ASSERT_THAT(job().Scale(3, 3), test::IsOk());
  for (const int trainer : {1, 2, 3}) Compare(trainer, 1);
  Exit(3, SIGKILL);
  for (const int trainer : {1, 2}) Halt(trainer, 10);
  EXPECT_TRUE(Orders(2).compare());
  Compare(1, 10);
  WriteCheckpoint(1, 10);
  EXPECT_FALSE(IsCommitted());
  Compare(2, 10);
  EXPECT_TRUE(IsCommitted());
}

}  // namespace
}  // namespace lockstep::coordinator
