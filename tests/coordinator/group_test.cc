// These tests cover which trainers form a process group, how long they may take, and what happens
// to a trainer that is stuck in one.

#include <csignal>

#include "coordinator/core/job/in_place/exchange_version.h"
#include "tests/coordinator/scenario.h"
#include "tests/support/matchers.h"

namespace lockstep::coordinator {
namespace {

using testing::Contains;
using testing::HasSubstr;

class Generations : public testing::Test, public Scenario {
 protected:
  void Start(int trainers, std::optional<double> connect_timeout = std::nullopt) {
    for (int node = 1; node <= trainers; ++node) AddNode(absl::StrCat("n", node), 1);
    Submit(1, trainers, connect_timeout);
    StartAll();
  }

  void BeginAll(int trainers, v1::Activity activity) {
    for (int trainer = 1; trainer <= trainers; ++trainer) Begin(trainer, activity);
  }

  std::vector<std::string> Warnings() const {
    std::vector<std::string> messages;
    for (const v1::Event& event : Events(v1::Event::kWarning)) {
      messages.push_back(event.warning().message());
    }
    return messages;
  }

  // The trainer dies, and its replacement, which is number `next`, has version 1.
  void Upgrade(int trainer, int next) {
    Exit(trainer, SIGKILL);
    DefinitionOf(next).set_exchange_version(1);
  }
};

TEST_F(Generations, Halt_MemberStaysInItsCollective_ItIsReplaced) {
  Start(3);
  BeginAll(3, v1::ACTIVITY_REDUCING);
  Pass(absl::Seconds(20));
  Exit(3, SIGKILL);
  Begin(1, v1::ACTIVITY_WAITING);
  Halt(1, 5);
  // The time before the halt does not count.
  Pass(absl::Seconds(25));
  EXPECT_THAT(job().Describe(now()).waiting_for(), HasSubstr("rank 1 on n2 to halt"));
  Pass(absl::Seconds(7));
  EXPECT_TRUE(Orders(2).dismissed());
  EXPECT_THAT(Warnings(),
              Contains(testing::ContainsRegex("rank 1 on n2 hung .* in the all-reduce")));
  EXPECT_EQ(Orders(1).seat().generation(), 2);
}

// Rank 0 has called `save` in step 5, and waits. Rank 1 is in a reduction.
class SavingMember : public Generations {
 protected:
  void StartWithPeerAtStep(int64_t hashed_step) {
    Start(2);
    for (const int trainer : {1, 2}) {
      Report(trainer, [&](v1::TrainerStatus& status) {
        status.mutable_holding()->mutable_position()->set_step(5);
        status.mutable_digest()->mutable_position()->set_step(trainer == 1 ? 5 : hashed_step);
        status.set_awaits_save(trainer == 1);
      });
    }
    Begin(1, v1::ACTIVITY_WAITING);
    BlockInCollective(2);
    Pass(absl::Minutes(6));
  }
};

TEST_F(SavingMember, PeerIsStuckBeforeItsHash_ItIsNamedAsHung) {
  StartWithPeerAtStep(1);
  EXPECT_THAT(Warnings(), Contains(HasSubstr("rank 1 on n2 hung")));
}

TEST_F(SavingMember, PeerHasSentItsHash_ASlowStorageHaltsNobody) {
  StartWithPeerAtStep(5);
  EXPECT_EQ(Orders(2).halt(), v1::HALT_UNSPECIFIED);
}

TEST_F(Generations, Forming_LargeGroup_GetsLongerAndProgressExtendsThat) {
  Start(80);
  EXPECT_EQ(Orders(1).seat().connect_timeout_ms(), 50'000);
  BeginAll(80, v1::ACTIVITY_FORMING);
  Pass(absl::Seconds(45));
  Begin(7, v1::ACTIVITY_FORMING);
  Pass(absl::Seconds(45));
  EXPECT_EQ(Orders(1).halt(), v1::HALT_UNSPECIFIED);
  Pass(absl::Seconds(8));
  EXPECT_EQ(Orders(1).halt(), v1::HALT_NOW);
}

TEST_F(Generations, Forming_JobSetsTheBound_ThatHolds) {
  Start(2, /*connect_timeout=*/200);
  EXPECT_EQ(Orders(1).seat().connect_timeout_ms(), 200'000);
  BeginAll(2, v1::ACTIVITY_FORMING);
  Pass(absl::Seconds(195));
  EXPECT_EQ(Orders(1).halt(), v1::HALT_UNSPECIFIED);
  Pass(absl::Seconds(8));
  EXPECT_EQ(Orders(1).halt(), v1::HALT_NOW);
}

TEST_F(Generations, Upgrade_FewHaveTheNewVersion_TheyWaitAndDisturbNobody) {
  Start(3);
  Upgrade(3, 4);
  Halt(1, 5);
  Halt(2, 5);
  JoinGeneration(1);
  JoinGeneration(2);
  Arrive(4);
  Pass(absl::Seconds(5));
  EXPECT_EQ(Orders(1).halt(), v1::HALT_UNSPECIFIED);
  EXPECT_EQ(Orders(4).seat().generation(), 0);
  EXPECT_THAT(Warnings(), Contains(HasSubstr("node n3 has a Lockstep of exchange version 1")));
}

TEST_F(Generations, Upgrade_LastOldTrainerIsDrained_TheNewOnesGoOnFromItsLastStep) {
  Start(2);
  Upgrade(2, 3);
  Halt(1, 5);
  JoinGeneration(1);
  Arrive(3);
  ReportSteps(1, 2, 6, 9);
  DrainNode("n1");
  RestartCoordinator();
  Halt(1, 9);
  EXPECT_TRUE(Orders(1).checkpoints().save_now());
  WriteCheckpoint(1, 9);
  MarkAndPrune(1);
  Pass(absl::Seconds(1));
  EXPECT_TRUE(Orders(1).dismissed());

  DefinitionOf(4).set_exchange_version(1);
  Arrive(4);
  EXPECT_EQ(Orders(4).seat().position().step(), 9);
  EXPECT_EQ(Orders(4).seat().world_size(), 1);
}

TEST(ExchangeVersionChooser, OlderMajority_WinsOnlyInTime_AndNeverAReproducibleJob) {
  Trainer old(TrainerRecord(), absl::UnixEpoch());
  old.record.set_attached(true);
  old.record.set_node("old");
  const std::vector trainers{&old};
  const JobRecord job;
  JobDefinition definition(job);
  ExchangeVersionChooser chooser(absl::Seconds(60));
  const auto choose_at = [&](int seconds) {
    return chooser.Choose(trainers, /*current=*/1, definition, absl::FromUnixSeconds(seconds));
  };
  EXPECT_EQ(choose_at(0), 1);
  EXPECT_EQ(choose_at(59), 1);
  EXPECT_EQ(choose_at(60), 0);
  v1::Definition reproducible;
  (*reproducible.mutable_facts())["kernels.float32"] = "ieee";
  ASSERT_THAT(definition.Adopt(reproducible), test::IsOk());
  EXPECT_EQ(choose_at(61), 1);
}

TEST_F(Generations, Upgrade_OnlyAnOldNodeHasTheCheckpoint_TheJobGoesOnThere) {
  Start(3);
  Upgrade(2, 4);
  Upgrade(3, 5);
  Arrive(4);
  Arrive(5);
  Halt(1, 9);
  WriteCheckpoint(1, 9);
  MarkAndPrune(1);
  // Whoever starts from now on has its node's version, and only n1 finds the checkpoint.
  for (int trainer = 6; Events(v1::Event::kGeneration).size() < 2; ++trainer) {
    ASSERT_LT(trainer, 30) << job().Describe(now()).waiting_for();
    Pass(absl::Seconds(1));
    if (!job().trainers().contains(Id(trainer))) continue;
    const bool has_checkpoint = job().trainers().at(Id(trainer)).record.node() == "n1";
    DefinitionOf(trainer).set_exchange_version(has_checkpoint ? 0 : 1);
    Report(trainer, [](auto& status) { status.set_phase(v1::PHASE_STARTING); });
    for (int waiting = 6; waiting <= trainer; ++waiting) {
      if (!job().trainers().contains(Id(waiting)) || !Orders(waiting).has_restore()) continue;
      const std::string expected = Orders(waiting).restore().expected();
      if (expected.empty()) {
        Arrive(waiting);
      } else {
        Report(waiting, [&](auto& status) { status.set_lacks(expected); });
      }
    }
  }
  const v1::GenerationEvent resumed = Events(v1::Event::kGeneration).back().generation();
  EXPECT_EQ(resumed.step(), 9);
  EXPECT_EQ(resumed.members(0).node(), "n1");
}

TEST_F(Generations, Upgrade_NewVersionPinsMore_OnlyItsOwnTrainersAreHeldToThat) {
  Start(4);
  Upgrade(4, 5);
  (*DefinitionOf(5).mutable_facts())["kernels.cudnn"] = "9";
  Arrive(5);
  EXPECT_FALSE(Orders(5).dismissed());
  RestartCoordinator();
  EXPECT_FALSE(Orders(1).dismissed());

  Upgrade(3, 6);
  (*DefinitionOf(6).mutable_facts())["kernels.cudnn"] = "8";
  Report(6, [](auto& status) { status.set_phase(v1::PHASE_STARTING); });
  EXPECT_TRUE(Orders(6).dismissed());
}

}  // namespace
}  // namespace lockstep::coordinator
