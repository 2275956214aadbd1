// These tests cover when a script for torchrun may start again without a node that has not
// confirmed the end of its processes.

#include "tests/coordinator/scenario.h"
#include "tests/support/matchers.h"

namespace lockstep::coordinator {
namespace {

class Restarts : public testing::Test, public Scenario {
 protected:
  // Rank 1's worker loses its connection, and rank 0 fails with `error`. Two nodes are idle.
  void DisconnectAndFail(const std::string& error) {
    for (const char* node : {"a", "b", "c", "d"}) AddNode(node, 1);
    v1::SubmitJobRequest request;
    v1::JobSpec& spec = *request.mutable_spec();
    spec.set_name("test");
    spec.add_command("train");
    spec.set_recovery("restart");
    spec.mutable_workers()->set_min(2);
    spec.mutable_checkpoint()->set_dir("/out");
    ASSERT_THAT(cluster().Submit(kJob, request, now()), test::IsOk());
    Advance();
    v1::TrainerProcess process;
    process.set_trainer(Id(1).str());
    process.set_master_port(1234);
    job().OnProcess(process, now());

    const WorkerId worker = job().trainers().at(Id(2)).worker;
    SilenceNode(worker.str());
    cluster().OnWorkerDisconnect(worker);
    process.mutable_end()->set_exit_code(1);
    process.mutable_end()->set_last_words(error);
    job().OnProcess(process, now());
    Pass(absl::Milliseconds(200));
  }

  int64_t Starts() { return job().record().gang().number(); }
};

TEST_F(Restarts, WorkerIsDisconnected_PeerFailsByItself_TheNextStartWaitsForTheLease) {
  DisconnectAndFail("ValueError: a bug");
  Pass(absl::Milliseconds(2500));
  EXPECT_EQ(Starts(), 1);
  Pass(absl::Seconds(1));
  EXPECT_EQ(Starts(), 2);
}

TEST_F(Restarts, WorkerIsDisconnected_PeerSawItsProcessGo_TheNextStartIsAtOnce) {
  DisconnectAndFail("RuntimeError: Connection closed by peer");
  EXPECT_EQ(Starts(), 2);
}

}  // namespace
}  // namespace lockstep::coordinator
