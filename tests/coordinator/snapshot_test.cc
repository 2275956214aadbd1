// These tests cover when a snapshot counts, and what a restart then chooses.

#include <map>

#include "tests/coordinator/scenario.h"
#include "tests/support/matchers.h"

namespace lockstep::coordinator {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// A script runs on the nodes a and b, with ranks 0 and 1. Node c is idle.
class Snapshots : public testing::Test, public Scenario {
 protected:
  void SetUp() override {
    for (const char* node : {"a", "b", "c"}) AddNode(node, 1);
    v1::SubmitJobRequest request;
    v1::JobSpec& spec = *request.mutable_spec();
    spec.set_name("test");
    spec.add_command("python");
    spec.add_command("train.py");
    spec.set_snapshots(true);
    spec.mutable_workers()->set_min(2);
    spec.mutable_checkpoint()->set_dir("/out");
    spec.mutable_checkpoint()->set_every_steps(0);
    ASSERT_THAT(cluster().Submit(kJob, request, now()), test::IsOk());
    Advance();
    for (const char* node : {"a", "b"}) reports_[node].set_listed(1);
    reports_["a"].add_scripts()->set_trainer(Id(1).str());
    reports_["a"].mutable_scripts(0)->set_training(true);
    Send();
  }

  void Send() {
    for (auto& [node, report] : reports_) {
      report.mutable_peer()->set_address(node);
      job().OnSnapshotReport(WorkerId(node), report);
    }
    Pass(absl::Milliseconds(100));
  }

  v1::SnapshotOrders OrdersOf(const std::string& node) {
    return cluster().WorkerOrders().at(WorkerId(node)).snapshots(0);
  }

  void Hold(const std::string& node, int64_t id, const std::vector<int>& ranks) {
    v1::Shards& shards = *reports_[node].add_held();
    shards.mutable_snapshot()->set_id(id);
    shards.mutable_snapshot()->set_step(id);
    shards.mutable_snapshot()->set_world_size(2);
    shards.mutable_ranks()->Assign(ranks.begin(), ranks.end());
    Send();
  }

  // Returns the id of a snapshot that each rank has handed to its own worker.
  int64_t Take() {
    const int64_t id = OrdersOf("a").invitation().id();
    Hold("a", id, {0});
    Hold("b", id, {1});
    return id;
  }

  void Mirror(int64_t id) {
    Hold("a", id, {1});
    Hold("b", id, {0});
  }

  int64_t Newest() { return job().record().snapshots().newest().id(); }

  std::map<std::string, v1::SnapshotReport> reports_;
};

TEST_F(Snapshots, WholeButNotMirrored_ThePreviousStays_AndNoThirdIsInvited) {
  const int64_t first = Take();
  Mirror(first);
  const int64_t second = Take();
  EXPECT_EQ(Newest(), first);
  EXPECT_THAT(OrdersOf("a").drop(), IsEmpty());
  EXPECT_EQ(OrdersOf("a").fetches(0).source().address(), "b");

  Mirror(second);
  EXPECT_EQ(Newest(), second);
  EXPECT_THAT(OrdersOf("a").drop(), testing::Contains(first));
  EXPECT_FALSE(OrdersOf("a").has_invitation());
}

TEST_F(Snapshots, WorkerOfAnEarlierRelease_TakesNoPart) {
  v1::AttachWorkerRequest old;
  old.set_worker("old");
  old.set_name("old");
  old.set_device("cpu");
  old.set_slots(1);
  ASSERT_THAT(cluster().OnWorkerRequest(old, now()), test::IsOk());
  Advance();
  const auto orders = cluster().WorkerOrders();
  EXPECT_EQ(orders.at(WorkerId("old")).standby_size(), 0);
  EXPECT_EQ(orders.at(WorkerId("c")).standby_size(), 1);
}

TEST_F(Snapshots, RankMissesTheBoundary_TheOthersShardIsDropped) {
  const int64_t id = OrdersOf("a").invitation().id();
  v1::ScriptStatus& late = *reports_["b"].add_scripts();
  late.set_trainer(Id(2).str());
  late.set_missed(id);
  Hold("a", id, {0});
  EXPECT_THAT(OrdersOf("a").drop(), ElementsAre(id));
  EXPECT_EQ(Newest(), 0);
}

TEST_F(Snapshots, NodeIsLostBeforeItsShardIsMirrored_TheRestartUsesThePrevious) {
  const int64_t first = Take();
  Mirror(first);
  Take();
  SilenceNode("b");
  Pass(absl::Seconds(4));
  v1::TrainerProcess process;
  process.set_trainer(Id(1).str());
  process.mutable_end()->set_stopped(true);
  job().OnProcess(process, now());
  Pass(absl::Milliseconds(300));

  ASSERT_EQ(job().record().gang().number(), 2);
  EXPECT_FALSE(OrdersOf("a").has_resume_from());
  const v1::Fetch fetch = OrdersOf("c").fetches(0);
  EXPECT_EQ(fetch.shards().snapshot().id(), first);
  EXPECT_THAT(fetch.shards().ranks(), ElementsAre(1));
  Hold("c", first, {1});
  EXPECT_EQ(OrdersOf("a").resume_from(), first);
}

TEST_F(Snapshots, Cancelled_CoordinatorRestartsBeforeTheStore_TheJobWaitsForTheHolders) {
  const int64_t id = Take();
  Mirror(id);
  job().Cancel(/*at_once=*/false, now());
  Pass(absl::Seconds(16));
  for (const int trainer : {1, 2}) {
    v1::TrainerProcess process;
    process.set_trainer(Id(trainer).str());
    process.mutable_end()->set_stopped(true);
    job().OnProcess(process, now());
  }
  Advance();
  RestartCoordinator();
  ASSERT_FALSE(job().finished());
  Send();
  EXPECT_EQ(OrdersOf("a").store().snapshot().id(), id);
}

TEST_F(Snapshots, Cancelled_NoLastSnapshotComes_TheScriptIsStoppedWithinItsGrace) {
  job().Cancel(/*at_once=*/false, now());
  Pass(absl::Seconds(14));
  EXPECT_TRUE(OrdersOf("a").invitation().last());
  EXPECT_EQ(job().record().gang().stop_signal(), 0);
  Pass(absl::Seconds(2));
  EXPECT_NE(job().record().gang().stop_signal(), 0);
}

}  // namespace
}  // namespace lockstep::coordinator
