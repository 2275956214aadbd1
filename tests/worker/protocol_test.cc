// These tests tell single stories of the trainer's protocol. The simulation tries it at large.

#include <gmock/gmock.h>

#include "worker/protocol/evaluation_protocol.h"
#include "worker/protocol/outbox.h"
#include "worker/protocol/trainer_protocol.h"

namespace lockstep::engine {
namespace {

using Action = TrainerProtocol::Action;

// The trainer is rank 0 of two in generation 1, and owns the checkpoint folder.
class Member : public testing::Test {
 protected:
  static constexpr int64_t kLastStep = 10;

  Member() {
    orders_.set_epoch(0);
    protocol_.BeginEpoch(0);
    protocol_.OnRestoreLoaded({});
    orders_.mutable_seat()->set_generation(1);
    orders_.mutable_seat()->set_world_size(2);
    orders_.mutable_checkpoints()->set_lease("job.1");
    EXPECT_EQ(Next(), Action::kJoin);
    protocol_.OnJoined({});
  }

  Action Next() { return protocol_.NextStep(orders_, kLastStep, save_); }

  void Step(StepRequests agreed = {}) {
    ASSERT_EQ(Next(), Action::kRunStep);
    ASSERT_TRUE(protocol_.OnReduced(agreed));
    v1::Event event;
    event.mutable_step();
    protocol_.CommitStep(event, orders_);
  }

  v1::TrainerStatus Status() {
    v1::AttachTrainerRequest request;
    outbox_.Rewind();
    outbox_.Fill(orders_, request);
    return request.status();
  }

  Outbox outbox_;
  TrainerProtocol protocol_{outbox_};
  v1::TrainerOrders orders_;
  TrainerProtocol::RequestedSave save_;
};

TEST_F(Member, GroupFails_HaltsAndReportsTheStateThatItHolds) {
  Step();
  ASSERT_EQ(Next(), Action::kRunStep);
  protocol_.OnGroupFailed("connection closed");
  EXPECT_EQ(Next(), Action::kWait);
  const v1::TrainerStatus status = Status();
  EXPECT_EQ(status.phase(), v1::PHASE_HALTED);
  EXPECT_EQ(status.halted_after(), 1);
  EXPECT_EQ(status.holding().position().step(), 1);
  EXPECT_EQ(status.abandoned_step(), 2);
  EXPECT_EQ(status.group_error(), "connection closed");
}

TEST_F(Member, ToldToHaltAtABoundary_AsksThePeersAndStopsOnlyOnceAllAgree) {
  orders_.set_halt(v1::HALT_AT_BOUNDARY);
  ASSERT_EQ(Next(), Action::kRunStep);
  EXPECT_TRUE(protocol_.requests().halt);
  Step({.halt = true});
  ASSERT_EQ(Next(), Action::kBeginDigest);
  protocol_.OnDigestBegun();
  ASSERT_EQ(Next(), Action::kSendDigest);
  protocol_.OnDigest({});
  EXPECT_EQ(Next(), Action::kWait);
  EXPECT_EQ(Status().phase(), v1::PHASE_HALTED);
}

TEST_F(Member, CheckpointDueWithoutALease_WaitsOnceAndThenSavesAfterALaterStep) {
  orders_.mutable_checkpoints()->set_every_steps(2);
  orders_.mutable_checkpoints()->clear_lease();
  Step();
  Step();
  ASSERT_EQ(Next(), Action::kAwaitLease);
  Step();
  Step();
  Step();
  orders_.mutable_checkpoints()->set_lease("job.2");
  EXPECT_EQ(Next(), Action::kSave);
}

// On GPUs the peers send a digest only after their next reduction. If they have not called `save`,
// they are in that reduction, and the checkpoint would wait for their digests for ever.
TEST_F(Member, SavesAloneWhileTheDigestsAreUnsent_InterruptsThePeersNextStep) {
  Step({.compare = true});
  save_.emplace();
  ASSERT_EQ(Next(), Action::kBeginDigest);
  protocol_.OnDigestBegun();
  ASSERT_EQ(Next(), Action::kRunStep);
  EXPECT_TRUE(protocol_.requests().interrupt);
  protocol_.OnDigest({});
  EXPECT_FALSE(protocol_.OnReduced({.interrupt = true}));
  EXPECT_EQ(Next(), Action::kSave);
  EXPECT_TRUE(Status().awaits_save());
}

TEST_F(Member, JobHasLeftItsEpochBehind_GivesUpItsStateAndSkipsAhead) {
  ASSERT_EQ(Next(), Action::kRunStep);
  protocol_.OnGroupFailed("");
  orders_.set_epoch(3);
  EXPECT_EQ(Next(), Action::kProceed);
  EXPECT_FALSE(Status().has_holding());
  EXPECT_EQ(protocol_.NextEpoch(orders_), 3);
}

// Gathering many pages takes long, and one unbroken wait would look like a hang.
TEST(Evaluation, EachPageOfPredictions_EndsAWait) {
  Outbox outbox;
  v1::EvaluationStatus description;
  description.set_batches(2);
  EvaluationProtocol protocol(outbox, description);
  v1::TrainerOrders orders;
  orders.mutable_evaluation()->mutable_scores();
  orders.mutable_evaluation()->add_predictions("first");
  EXPECT_EQ(protocol.Next(orders), EvaluationProtocol::Action::kNextPage);
  EXPECT_EQ(protocol.Next(orders), EvaluationProtocol::Action::kWait);
  orders.mutable_evaluation()->set_predictions_from(1);
  orders.mutable_evaluation()->set_predictions(0, "second");
  EXPECT_EQ(protocol.Next(orders), EvaluationProtocol::Action::kProceed);
  EXPECT_THAT(protocol.TakePredictions(), testing::ElementsAre("first", "second"));
}

}  // namespace
}  // namespace lockstep::engine
