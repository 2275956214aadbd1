// Each case gives PlanGeneration() the reports of some trainers, and states the plan in one line.

#include "coordinator/core/job/in_place/generation_plan.h"

#include <deque>
#include <functional>

#include <absl/strings/str_join.h>
#include <gtest/gtest.h>

namespace lockstep::coordinator {
namespace {

// A Reports object describes a job whose generation 3 is ending. Trainers are named by a letter,
// oldest first, and each is on a node of the same name unless a case says otherwise.
class Reports {
 public:
  Reports() {
    input.generation.set_number(3);
    input.size = {.min = 1, .max = 4};
    input.holder_grace = absl::Seconds(10);
  }

  // Adds a trainer that has warmed up and waits for its first rank.
  Trainer& Newcomer(const std::string& name, const std::string& node = "") {
    TrainerRecord record;
    record.set_id(name);
    record.set_worker(node.empty() ? name : node);
    record.set_node(record.worker());
    record.set_attached(true);
    Trainer& trainer = trainers_.emplace_back(record, input.now);
    trainer.status.set_sequence(1);
    trainer.status.set_phase(v1::PHASE_HALTED);
    input.trainers.push_back(&trainer);
    return trainer;
  }

  // Adds a trainer that was dropped from `generation` after `step`, and has come back.
  Trainer& Dropped(const std::string& name, int64_t generation, int64_t step) {
    Trainer& trainer = Newcomer(name);
    trainer.record.set_generation(generation);
    trainer.status.set_halted_after(generation);
    trainer.status.mutable_holding()->set_generation(generation);
    trainer.status.mutable_holding()->mutable_position()->set_step(step);
    return trainer;
  }

  // Adds a member that has halted after `step`.
  Trainer& Member(const std::string& name, int64_t step) {
    Trainer& trainer = Dropped(name, 3, step);
    trainer.record.set_member(true);
    trainer.record.set_rank(input.generation.world_size());
    input.generation.set_world_size(input.generation.world_size() + 1);
    return trainer;
  }

  // Adds a trainer that has just restored the checkpoint of `step`.
  void Restorer(const std::string& name, int64_t step) {
    Newcomer(name).status.mutable_holding()->mutable_position()->set_step(step);
    input.restorer = TrainerId(name);
  }

  PlanInput input;

 private:
  std::deque<Trainer> trainers_;
};

// Members are listed by rank. "<" marks one that receives the state, and "*" the owner.
std::string Summary(const GenerationPlan& plan) {
  constexpr const char* kActions[] = {"wait",
                                      "wait for state",
                                      "restore",
                                      "remove failed",
                                      "remove unfit",
                                      "save and cancel",
                                      "save and change version",
                                      "save and wait",
                                      "begin"};
  std::string text = kActions[static_cast<int>(plan.action)];
  if (!plan.blamed.empty()) absl::StrAppend(&text, " ", plan.blamed);
  for (const auto& [id, receives] : plan.members)
    absl::StrAppend(&text, " ", id, receives ? "<" : "", id == plan.owner ? "*" : "");
  if (!plan.source.empty()) absl::StrAppend(&text, ", from ", plan.source);
  if (plan.generation.check_links()) absl::StrAppend(&text, ", check links");
  if (!plan.too_far_ahead.empty())
    absl::StrAppend(&text, ", ahead ", absl::StrJoin(plan.too_far_ahead, " "));
  if (!plan.released.empty())
    absl::StrAppend(&text, ", release ", absl::StrJoin(plan.released, " "));
  return plan.reason.empty() ? text : absl::StrCat(text, ": ", plan.reason);
}

struct PlanCase {
  std::string name;
  std::function<void(Reports&)> given;
  std::string plan;
};

void PrintTo(const PlanCase& plan_case, std::ostream* out) { *out << plan_case.name; }

std::vector<PlanCase> PlanCases() {
  return {
      {"MembersStillTrain",
       [](Reports& job) {
         job.Member("a", 7);
         for (const char* name : {"b", "c"})
           job.Member(name, 7).status.set_phase(v1::PHASE_TRAINING);
       },
       "wait: rank 1 on b and 1 more to halt"},
      {"OwnerIsOneStepBehind",
       [](Reports& job) {
         job.input.owner = job.Member("a", 7).id;
         job.Member("b", 8);
         job.input.generation.add_reasons("rank 2 on c is gone");
       },
       "begin a< b*, from b: rank 2 on c is gone"},
      {"OwnerIsUpToDate",
       [](Reports& job) {
         job.Member("a", 7);
         job.input.owner = job.Member("b", 7).id;
       },
       "begin a b*, from a"},
      {"LaterStepOfAnOlderGeneration",
       [](Reports& job) {
         job.Dropped("a", 2, 9);
         job.Member("b", 7);
       },
       "begin a< b*, from b: rank 0 on a joined"},
      {"NewcomerSharesANode",
       [](Reports& job) {
         job.Member("a", 7);
         job.Member("b", 7);
         job.Newcomer("c", "a").record.set_slot(1);
       },
       "begin a* c< b, from a: rank 1 on a joined"},
      {"MoreTrainersThanRanks",
       [](Reports& job) {
         job.input.size.max = 2;
         job.Newcomer("a");
         job.Member("b", 7);
         job.Member("c", 7);
       },
       "begin b* c, from b"},
      {"NewcomerIsInAnEarlierEpoch",
       [](Reports& job) {
         Trainer& member = job.Member("a", 7);
         member.status.set_epoch(1);
         member.status.mutable_holding()->mutable_position()->set_epoch(1);
         job.Newcomer("b");
       },
       "begin a*, from a"},
      {"NewcomerIsInALaterEpoch",
       [](Reports& job) {
         job.Member("a", 7);
         job.Newcomer("b").status.set_epoch(1);
       },
       "begin a*, from a, ahead b"},
      {"SourceIsPastItsOwnState", [](Reports& job) { job.Member("a", 7).status.set_epoch(1); },
       "remove failed a: rank 0 on a holds a state of an earlier epoch than it is in"},
      {"LeaverIsNotNeeded",
       [](Reports& job) {
         job.Member("a", 7).leaving = true;
         job.Member("b", 7);
       },
       "begin b*, from b, release a"},
      {"LeaverAloneHoldsTheState",
       [](Reports& job) {
         job.Member("a", 7).leaving = true;
         job.Newcomer("b");
       },
       "begin b< a*, from a: rank 0 on b joined"},
      {"TooFewStay",
       [](Reports& job) {
         job.input.size.min = 2;
         job.Member("a", 7);
         job.Member("b", 7).leaving = true;
         job.Newcomer("c").record.set_exchange_version(1);
       },
       "save and wait, from a, release b: trainers: 2 ready, and workers.min is 2, but 1 run "
       "another version of Lockstep"},
      {"JobIsCancelled",
       [](Reports& job) {
         job.input.cancelling = true;
         job.Member("a", 7);
       },
       "save and cancel, from a"},
      {"HoldersHaveTheOldVersion",
       [](Reports& job) {
         job.input.exchange_version = 1;
         job.Member("a", 7);
         job.Newcomer("b").record.set_exchange_version(1);
       },
       "save and change version, from a, release a"},
      {"NobodyHoldsAState", [](Reports& job) { job.Newcomer("a"); }, "restore"},
      {"HolderHasJustFallenSilent",
       [](Reports& job) { job.Dropped("a", 3, 7).lost_at = job.input.now - absl::Seconds(9); },
       "wait for state: rank 0 on a to come back with the state"},
      {"HolderIsSilentBeyondItsGrace",
       [](Reports& job) { job.Dropped("a", 3, 7).lost_at = job.input.now - absl::Seconds(10); },
       "restore"},
      {"OldStateIsAsFarAsTheCheckpoint",
       [](Reports& job) {
         job.input.saved_step = 5;
         job.Dropped("a", 2, 5);
       },
       "begin a*, from a: rank 0 on a joined"},
      {"OldStateIsBehindTheCheckpoint",
       [](Reports& job) {
         job.input.saved_step = 6;
         job.Dropped("a", 2, 5);
       },
       "restore"},
      {"RestoredWhileAnotherStarts",
       [](Reports& job) {
         job.input.last_call_ends = job.input.now + absl::Seconds(1);
         job.Restorer("a", 5);
         job.Newcomer("b").status.set_phase(v1::PHASE_STARTING);
       },
       "wait, from a: 1 more trainers to start"},
      {"RestoredAndTheLastCallIsOver",
       [](Reports& job) {
         job.input.generation.set_number(0);
         job.Newcomer("a");
         job.Restorer("b", 5);
         job.Newcomer("c").status.set_phase(v1::PHASE_STARTING);
       },
       "begin a<* b, from b: the job started"},
      {"NewcomerIsOnASuspectNode",
       [](Reports& job) {
         job.Member("a", 7);
         job.input.suspect_workers = {job.Newcomer("b").worker};
       },
       "begin a* b<, from a, check links: rank 1 on b joined"},
      {"GroupFailsForTheSecondTime",
       [](Reports& job) {
         job.input.group_failures = {.count = 1, .last_generation = 2};
         job.Member("a", 7);
         job.Member("b", 7).status.set_group_error("reset");
       },
       "begin a* b, from a, check links: the process group failed on rank 1 on b: reset"},
      {"GroupFailsForTheThirdTime",
       [](Reports& job) {
         job.input.group_failures = {.count = 2, .last_generation = 2};
         job.input.generation.set_stuck(true);
         job.Member("a", 7);
         job.Member("b", 7);
       },
       "remove unfit b, from a: rank 1 on b was removed, because all members were waiting for each "
       "other"},
      {"GroupFailsBecauseAMemberDied",
       [](Reports& job) {
         job.Member("a", 7).status.set_group_error("reset");
         job.input.generation.set_world_size(2);
       },
       "begin a*, from a"},
      {"OneMemberHasTheMostBrokenLinks",
       [](Reports& job) {
         job.Member("a", 7).status.add_unreachable(1);
         job.Member("b", 7);
         job.Member("c", 7).status.add_unreachable(1);
       },
       "remove unfit b, from a: rank 1 on b and rank 0 on a reach the coordinator but not each "
       "other, so the first was removed"},
  };
}

class Plans : public testing::TestWithParam<PlanCase> {};
INSTANTIATE_TEST_SUITE_P(Generation, Plans, testing::ValuesIn(PlanCases()),
                         [](const auto& info) { return info.param.name; });

TEST_P(Plans, FollowFromTheReports) {
  Reports job;
  GetParam().given(job);
  EXPECT_EQ(Summary(PlanGeneration(job.input)), GetParam().plan);
}

TEST(GenerationPlan, Transfer_NamesTheSourceByItsNewRank) {
  Reports job;
  job.Newcomer("a");
  job.Member("b", 7);
  const GenerationRecord next = PlanGeneration(job.input).generation;
  EXPECT_EQ(next.number(), 4);
  EXPECT_EQ(next.position().step(), 7);
  EXPECT_EQ(next.source_rank(), 1);
  EXPECT_TRUE(next.has_newcomer());
}

TEST(GenerationPlan, FailedGroup_PlannedAgain_CountsOnce) {
  Reports job;
  job.Member("a", 7).status.set_group_error("reset");
  for (int round = 0; round < 3; ++round)
    job.input.group_failures = PlanGeneration(job.input).group_failures;
  EXPECT_EQ(job.input.group_failures.count, 1);
}

}  // namespace
}  // namespace lockstep::coordinator
