// These tests cover what the coordinator makes of restores and saves, above all of those that fail.

#include <csignal>

#include "tests/coordinator/scenario.h"
#include "tests/support/matchers.h"

namespace lockstep::coordinator {
namespace {

class FolderAccess : public testing::Test, public Scenario {
 protected:
  // Trainer 1 is on the node a, and trainer 2 on b.
  FolderAccess() {
    AddNode("a", 1);
    AddNode("b", 1);
    Submit(1, 2);
  }

  void FailToSave(int trainer, bool stalled) {
    while (Orders(trainer).checkpoints().lease().empty()) Pass(absl::Milliseconds(100));
    Report(trainer, [&](auto& status) { status.mutable_checkpoints()->set_stalled(stalled); });
    WriteCheckpoint(trainer, 10, "it failed");
  }
};

TEST_F(FolderAccess, Save_ThatStalls_PassesToAnotherMemberWithoutARegroup) {
  StartAll();
  const std::string lease = Orders(1).checkpoints().lease();
  FailToSave(1, /*stalled=*/true);
  EXPECT_FALSE(Orders(1).has_checkpoints());
  EXPECT_THAT(Orders(2).checkpoints().prune(), testing::ElementsAre(lease));
  EXPECT_EQ(Orders(1).halt(), v1::HALT_UNSPECIFIED);
  EXPECT_THAT(Events(v1::Event::kWarning), testing::SizeIs(1));
}

TEST_F(FolderAccess, Save_ThatFailsEverywhere_ChangesTheLeaderOnlyNowAndThen) {
  StartAll();
  for (const int owner : {1, 1, 1, 2, 2, 2, 2, 2, 2, 1}) {
    ASSERT_TRUE(Orders(owner).leads());
    FailToSave(owner, /*stalled=*/false);
  }
}

TEST_F(FolderAccess, Restore_ThatKeepsFailing_PassesToAnotherNodeOnce) {
  const auto fail = [](v1::TrainerStatus& status) { status.set_restore_error("it hangs"); };
  for (const int trainer : {1, 2})
    Report(trainer, [](auto& status) { status.set_phase(v1::PHASE_STARTING); });
  Report(1, fail);
  Pass(absl::Seconds(5));
  EXPECT_TRUE(Orders(1).has_restore());
  Pass(absl::Seconds(6));
  EXPECT_TRUE(Orders(1).dismissed());
  Report(3, [](auto& status) { status.set_phase(v1::PHASE_STARTING); });
  Report(2, fail);
  Pass(absl::Minutes(1));
  EXPECT_TRUE(Orders(2).has_restore());
  EXPECT_THAT(Events(v1::Event::kWarning), testing::SizeIs(2));
}

TEST_F(FolderAccess, ShuffleVersion_ReachesEveryTrainer_AlsoAfterARestart) {
  Report(1, [](auto& status) { status.set_phase(v1::PHASE_STARTING); });
  Report(1, [](auto& status) {
    status.mutable_restored()->set_run(1);
    status.mutable_restored()->set_shuffle_version(1);
  });
  Report(2, [](auto& status) { status.set_phase(v1::PHASE_STARTING); });
  RestartCoordinator();
  EXPECT_EQ(Orders(2).shuffle_version(), 1);
  Exit(1, SIGKILL);
  EXPECT_EQ(Orders(2).restore().shuffle_version(), 1);
}

}  // namespace
}  // namespace lockstep::coordinator
