// These tests cover what follows when a trainer exits, within its loop or in the code after it.

#include <csignal>

#include "tests/coordinator/scenario.h"
#include "tests/support/matchers.h"

namespace lockstep::coordinator {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

class Exits : public testing::Test, public Scenario {
 protected:
  // Each trainer has a node of its own, and the job needs all of them.
  void Start(int trainers) {
    for (int node = 1; node <= trainers; ++node) AddNode(absl::StrCat("n", node), 1);
    Submit(trainers, trainers);
    StartAll();
  }

  static void HoldFinalState(v1::TrainerStatus& status) {
    status.set_phase(v1::PHASE_AT_END);
    status.mutable_holding()->mutable_position()->set_step(100);
    status.mutable_holding()->mutable_position()->set_closed(true);
  }

  // Trainer 1 leads, and has the final checkpoint committed.
  void WriteFinalCheckpoint(int trainers) {
    for (int trainer = 1; trainer <= trainers; ++trainer) ReachEnd(trainer, 100);
    const std::string lease = Orders(1).checkpoints().lease();
    Report(1, [&](v1::TrainerStatus& status) {
      v1::CheckpointRef& written = *status.mutable_checkpoints()->mutable_written();
      written.set_lease(lease);
      written.set_folder("final");
      *written.mutable_position() = status.holding().position();
    });
  }

  void FinishLoop(int trainers) {
    Start(trainers);
    WriteFinalCheckpoint(trainers);
    MarkAndPrune(1);
    ASSERT_TRUE(Orders(1).finished());
  }

  // A new trainer reads the final checkpoint, and comes out of its loop as the leader.
  void SkipLoop(int trainer) {
    Report(trainer, [](auto& status) { status.set_phase(v1::PHASE_STARTING); });
    const v1::Restore restore = Orders(trainer).restore();
    ASSERT_THAT(restore.committed(), SizeIs(1));
    ASSERT_EQ(restore.final_lease(), restore.committed(0).lease());
    Report(trainer, [&](v1::TrainerStatus& status) {
      HoldFinalState(status);
      status.mutable_restored()->set_run(1);
      *status.mutable_restored()->mutable_checkpoints() = restore.committed();
    });
    MarkAndPrune(trainer);
    ASSERT_TRUE(Orders(trainer).finished());
    ASSERT_TRUE(Orders(trainer).leads());
  }

  // The trainer gives up its state and closes its connection, as sys.exit() makes it do.
  void BeginToExit(int trainer) {
    Report(trainer, [](v1::TrainerStatus& status) {
      status.set_phase(v1::PHASE_BETWEEN_STEPS);
      status.clear_holding();
    });
    Silence(trainer);
    job().OnTrainerDisconnect(Id(trainer));
  }

  void ExitSaying(int trainer, v1::ProcessEnd end, const std::string& last_words) {
    v1::TrainerProcess process;
    process.set_trainer(Id(trainer).str());
    end.set_last_words(last_words);
    *process.mutable_end() = std::move(end);
    job().OnProcess(process, now());
    Advance();
  }

  v1::JobState State() { return job().Describe(now()).state(); }
  std::string Cause() { return job().record().last_failure().cause(); }
};

TEST_F(Exits, MemberIsStuckInTheLastCollective_TheJobSucceedsWithoutIt) {
  Start(2);
  BlockInCollective(2);
  WriteFinalCheckpoint(1);
  MarkAndPrune(1);
  ASSERT_TRUE(Orders(1).finished());
  Exit(1, 0);
  Pass(absl::Seconds(8));
  EXPECT_FALSE(job().finished());
  Pass(absl::Seconds(4));
  EXPECT_EQ(job().Describe(now()).state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(Exits, AfterTheLoop_LeaderIsKilled_OneTrainerRunsTheEndingAgain) {
  FinishLoop(2);
  Exit(1, SIGKILL);
  EXPECT_FALSE(Orders(2).leads());
  Exit(2, 0);
  RestartCoordinator();
  ASSERT_FALSE(job().finished());
  EXPECT_THAT(job().trainers(), SizeIs(1));
  EXPECT_THAT(Events(v1::Event::kWarning).back().warning().message(),
              HasSubstr("the code after the loop runs again"));
  SkipLoop(3);
  Exit(3, 0);
  EXPECT_EQ(State(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(job().record().outcome().step(), 100);
}

TEST_F(Exits, AfterTheLoop_LeadersNodeIsLost_TheNodeThatIsLeftWillDoAtNoAttempt) {
  FinishLoop(2);
  Exit(2, 0);
  Silence(1);
  SilenceNode("n1");
  Pass(absl::Seconds(5));
  ASSERT_FALSE(job().finished());
  EXPECT_EQ(Cause(), "");
  SkipLoop(3);
  Exit(3, 0);
  EXPECT_EQ(State(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(Exits, AfterTheLoop_EveryLeaderIsKilled_TheJobFails) {
  FinishLoop(1);
  for (int trainer = 1; trainer <= 5; ++trainer) {
    Exit(trainer, SIGKILL);
    Pass(absl::Seconds(5));
    ASSERT_FALSE(job().finished());
    SkipLoop(trainer + 1);
  }
  Exit(6, SIGKILL);
  EXPECT_THAT(job().record().outcome().error(), HasSubstr("SIGKILL"));
}

TEST_F(Exits, AfterTheLoop_AnotherIsKilledOrTheLeaderIsSilentForAWhile_NothingRunsAgain) {
  FinishLoop(2);
  Exit(2, SIGKILL);
  Silence(1);
  Pass(absl::Seconds(5));
  ASSERT_FALSE(job().finished());
  Wake();
  Pass(absl::Seconds(1));
  EXPECT_TRUE(Orders(1).leads());
  Exit(1, 0);
  EXPECT_EQ(State(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(Events(v1::Event::kWarning), IsEmpty());
}

TEST_F(Exits, AfterTheLoop_LeaderBecomesAnotherProgram_ItsStatusDecides) {
  FinishLoop(1);
  Silence(1);
  job().OnTrainerDisconnect(Id(1));
  Pass(absl::Minutes(2));
  Exit(1, 0, 3);
  EXPECT_THAT(job().record().outcome().error(), HasSubstr("exited with status 3"));
}

TEST_F(Exits, AfterTheLoop_AnotherWaitsForWhatTheLostLeaderWrites_ItIsDismissed) {
  FinishLoop(2);
  Exit(1, SIGKILL);
  Pass(absl::Seconds(25));
  EXPECT_FALSE(Orders(2).dismissed());
  Pass(absl::Seconds(10));
  EXPECT_TRUE(Orders(2).dismissed());
  SkipLoop(3);
}

TEST_F(Exits, AtTheEnd_OwnerGoesWithItsLastReport_AnotherLeads) {
  Start(2);
  WriteFinalCheckpoint(2);
  Exit(1, SIGKILL);
  MarkAndPrune(2);
  EXPECT_TRUE(Orders(2).finished());
  EXPECT_TRUE(Orders(2).leads());
  Exit(2, 0);
  EXPECT_EQ(State(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(Exits, InTheLoop_SlowExit_IsWaitedForAndCountsWithItsMessage) {
  Start(1);
  v1::ProcessEnd end;
  end.set_exit_code(1);
  for (int trainer = 1; trainer <= 6; ++trainer) {
    if (trainer > 1) Arrive(trainer);
    BeginToExit(trainer);
    Pass(absl::Seconds(20));
    ASSERT_FALSE(Orders(trainer).dismissed());
    EXPECT_THAT(job().Describe(now()).waiting_for(), HasSubstr("to exit"));
    ExitSaying(trainer, end, "bad sample");
    Pass(absl::Seconds(5));
  }
  EXPECT_THAT(job().record().outcome().error(), HasSubstr("status 1: bad sample (6 attempts"));
}

TEST_F(Exits, InTheLoop_ExitNeverEnds_IsKilledAndCountsWithItsMessage) {
  Start(1);
  BeginToExit(1);
  Pass(absl::Seconds(35));
  ASSERT_FALSE(Orders(1).dismissed());
  EXPECT_EQ(job().AssignmentOf(job().trainers().at(Id(1))).value().stop_signal(), SIGKILL);
  v1::ProcessEnd end;
  end.set_signal(SIGKILL);
  end.set_stopped(true);
  ExitSaying(1, end, "bad sample");
  EXPECT_THAT(Cause(), AllOf(HasSubstr("workers.grace"), HasSubstr("bad sample")));
}

TEST_F(Exits, InTheLoop_ExitHandlerRunsWhileItIsStillHeard_IsKilledForItsMessageToo) {
  Start(1);
  Begin(1, v1::ACTIVITY_STEP_BODY);
  Report(1, [](v1::TrainerStatus& status) {
    status.set_phase(v1::PHASE_BETWEEN_STEPS);
    status.clear_holding();
  });
  Pass(absl::Seconds(35));
  EXPECT_EQ(job().AssignmentOf(job().trainers().at(Id(1))).value().stop_signal(), SIGKILL);
}

TEST_F(Exits, InTheLoop_OnlyTrainerFreezes_ThatCounts) {
  Start(1);
  Silence(1);
  Pass(absl::Seconds(20));
  EXPECT_THAT(Cause(), HasSubstr("is frozen"));
}

TEST_F(Exits, InTheLoop_AllExitWithStatusZero_FailsAtOnceAndSaysToUseBreak) {
  Start(2);
  Exit(1, 0);
  EXPECT_FALSE(job().finished());
  Exit(2, 0);
  EXPECT_THAT(job().record().outcome().error(), HasSubstr("use `break`"));
}

TEST_F(Exits, InTheLoop_StatusZeroWithStepsBetweenOrOnADrain_IsReplaced) {
  Start(1);
  Exit(1, 0);
  Arrive(2);
  JoinGeneration(2);
  ReportSteps(2, 2, 1, 3);
  Exit(2, 0);
  Pass(absl::Seconds(1));
  Arrive(3);
  JoinGeneration(3);
  DrainNode("n1");
  Exit(3, 0);
  EXPECT_FALSE(job().finished());
}

}  // namespace
}  // namespace lockstep::coordinator
