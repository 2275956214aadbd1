// These tests cover what the worker of a launch takes from its coordinator.

#include "worker/daemon/own_job.h"

#include <absl/strings/match.h>
#include <google/protobuf/text_format.h>

#include "tests/support/matchers.h"

namespace lockstep::daemon {
namespace {

template <typename Message>
Message FromText(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message));
  return message;
}

OwnJob MakeOwnJob() {
  return OwnJob(FromText<v1::JobSpec>(R"(
      command: "mine" restart_args: "--resume" working_dir: "/mine"
      env { key: "OWN" value: "1" } checkpoint { dir: "/mine/out" })"));
}

v1::AttachWorkerResponse ForeignOrders() {
  const std::string foreign = R"(
      job: "j" command: "foreign" working_dir: "/foreign" has_code: true logs { dir: "/foreign" }
      torchrun { rdzv_id: "foreign" } environment { key: "PYTHONPATH" value: "/foreign" }
      environment { key: "LOCKSTEP_CHECKPOINT_DIR" value: "/foreign" })";
  return FromText<v1::AttachWorkerResponse>(absl::StrCat("assignments {", foreign, R"(
      trainer: "j.1" local_slots: 0 environment { key: "RANK" value: "3" }
      environment { key: "ROLE_NAME" value: "foreign" }
      environment { key: "TORCHELASTIC_RESTART_COUNT" value: "1" } }
      snapshots { series: "abc" dir: "/foreign" } standby {)",
                                                         foreign, "}"));
}

TEST(OwnJob, ForeignOrders_KeepOnlyTheirNumbers) {
  v1::AttachWorkerResponse orders = ForeignOrders();
  ASSERT_THAT(MakeOwnJob().Impose(orders), test::IsOk());
  EXPECT_FALSE(absl::StrContains(orders.SerializeAsString(), "foreign"));
  const v1::Assignment& assignment = orders.assignments(0);
  EXPECT_THAT(assignment.command(), testing::ElementsAre("mine", "--resume"));
  EXPECT_FALSE(assignment.has_code());
  EXPECT_EQ(assignment.environment().at("RANK"), "3");
  EXPECT_EQ(assignment.environment().at("OWN"), "1");
  EXPECT_EQ(orders.standby(0).working_dir(), "/mine");
  EXPECT_EQ(orders.snapshots(0).dir(), "/mine/out");
}

TEST(OwnJob, ValueThatIsNotPlain_IsRefused) {
  v1::AttachWorkerResponse orders = ForeignOrders();
  (*orders.mutable_assignments(0)->mutable_environment())["MASTER_ADDR"] = "a b";
  EXPECT_THAT(MakeOwnJob().Impose(orders), test::FailsWith("MASTER_ADDR"));
  orders = ForeignOrders();
  orders.mutable_snapshots(0)->set_series("../other");
  EXPECT_THAT(MakeOwnJob().Impose(orders), test::FailsWith("series"));
}

}  // namespace
}  // namespace lockstep::daemon
