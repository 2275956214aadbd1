// These tests run several replicas as threads of one process, over real process groups and the real
// coordinator's decisions. `./dev sanitize` repeats them under ThreadSanitizer.

#include "worker/replica/replica.h"

#include <atomic>
#include <csignal>
#include <latch>
#include <map>
#include <thread>

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "common/base/status.h"
#include "coordinator/core/cluster.h"
#include "tests/support/groups.h"
#include "tests/support/matchers.h"
#include "worker/protocol/outbox.h"

namespace lockstep::engine {
namespace {

constexpr int64_t kStepsPerEpoch = 6;
constexpr int64_t kEpochs = 2;
constexpr int64_t kWeights = 16;

class Weights final : public Stateful {
 public:
  StateDict state_dict() const override { return {{"weights", values}}; }
  void load_state_dict(const StateDict& state) override { values.copy_(state.at("weights")); }

  at::Tensor values = at::zeros({kWeights});
};

// Its arithmetic is exact, and a step that is left out or done twice changes the result.
void ApplyStep(Weights& weights, const at::Tensor& gradient) {
  weights.values.mul_(2).add_(gradient);
}

at::Tensor GradientOfStep(int64_t step) { return at::arange(kWeights, at::kFloat).add(step); }

// Reduces the members' slices of the gradient, with their requests behind them.
absl::StatusOr<StepRequests> ReduceStep(collective::Group& group, int64_t step, StepRequests mine,
                                        at::Tensor& gradient) {
  const at::Tensor sums = at::zeros({kWeights + 3});
  gradient = sums.narrow(0, 0, kWeights);
  gradient.copy_(GradientOfStep(step))
      .mul_(at::arange(kWeights).remainder(group.size()).eq(group.rank()));
  sums.narrow(0, kWeights, 3).copy_(at::tensor({+mine.halt, +mine.compare, +mine.interrupt}));
  group.Start(collective::Operation::AllReduce(sums));
  RETURN_IF_ERROR(group.Wait());
  const float* asked = sums.const_data_ptr<float>() + kWeights;
  return StepRequests{.halt = asked[0] > 0, .compare = asked[1] > 0, .interrupt = asked[2] > 0};
}

// A driver of its own, which has no data set and no loss. It returns the final weights, or nothing
// if it has died because `dies` said so before a step.
std::optional<at::Tensor> Drive(std::unique_ptr<CoordinatorClient> coordinator,
                                const std::function<bool(int64_t step)>& dies) {
  Weights weights;
  State state;
  state.Add(checkpoint::kModelPart, weights);
  Replica replica(state, std::move(coordinator),
                  {.backend = collective::WithSharedMemory(collective::Gloo())});
  const JobPlan plan{.total_steps = kEpochs * kStepsPerEpoch, .last_epoch = kEpochs - 1};
  for (int64_t epoch = replica.Start(plan).epoch.value_or(kEpochs); epoch < kEpochs;
       epoch = replica.NextEpoch()) {
    replica.BeginEpoch(epoch);
    replica.LoadRestoredState();
    replica.BeginSteps();
    while (const auto requests = replica.BeginStep([&] { return (epoch + 1) * kStepsPerEpoch; })) {
      const int64_t step = replica.position().step() + 1;
      if (!requests->interrupt && dies(step)) return std::nullopt;
      at::Tensor gradient;
      if (!replica.EndReduction(ReduceStep(replica.group(), step, *requests, gradient))) continue;
      ApplyStep(weights, gradient);
      if (step == 4) state.request().Add("fourth", {}, weights);
      v1::Event event;
      event.mutable_step();
      replica.CommitStep(event);
    }
    replica.EndSteps(/*samples=*/0);
  }
  replica.Finish();
  return weights.values;
}

// Plays a worker whose trainers are threads, and the network between all of them and a Cluster.
class Replicas : public testing::Test {
 protected:
  static constexpr int kTrainers = 3;

  // Runs the job to its end. Returns the weights of each trainer that got there.
  std::vector<at::Tensor> RunJob(const std::function<bool(int64_t step)>& dies) {
    v1::SubmitJobRequest request;
    v1::JobSpec& spec = *request.mutable_spec();
    spec.set_name("threads");
    spec.add_command("train");
    spec.set_recovery("in_place");
    spec.mutable_workers()->set_min(kTrainers);
    spec.mutable_workers()->set_max(kTrainers);
    spec.mutable_workers()->set_hang_timeout(0);
    spec.mutable_checkpoint()->set_dir(folder_.path());
    spec.mutable_checkpoint()->set_every_steps(3);
    CHECK_OK(cluster_.Submit(job_id_, request, now_));
    coordinator::Job& job = *cluster_.FindJob(job_id_);
    for (; !job.finished(); now_ += absl::Milliseconds(5)) {
      ExchangeMessages(job, dies);
      absl::SleepFor(absl::Milliseconds(1));
    }
    EXPECT_EQ(job.Describe(now_).error(), "");
    std::vector<at::Tensor> results;
    for (auto& [id, trainer] : trainers_) {
      trainer.thread.join();
      if (trainer.result) results.push_back(*trainer.result);
    }
    return results;
  }

  static at::Tensor Expected() {
    Weights weights;
    for (int64_t step = 1; step <= kEpochs * kStepsPerEpoch; ++step) {
      ApplyStep(weights, GradientOfStep(step));
    }
    return weights.values;
  }

  // These are the steps of the checkpoints that the job has gone back to.
  std::vector<int64_t> rollbacks_;

 private:
  // A real trainer exits when it is dismissed. This ends a thread in the same way.
  struct Dismissed : std::exception {};

  struct Trainer {
    Outbox outbox;
    CoordinatorClient::Orders orders = std::make_shared<const v1::TrainerOrders>();
    CoordinatorClient::Listener listener;
    v1::TrainerProcess process;
    std::optional<at::Tensor> result;
    std::thread thread;
  };

  class Client final : public CoordinatorClient {
   public:
    Client(Replicas& test, Trainer& trainer) : test_(test), trainer_(trainer) {}

    void Update(absl::FunctionRef<void(v1::TrainerStatus&)> change) override {
      const absl::MutexLock lock(test_.mutex_);
      trainer_.outbox.Update(change);
    }
    void ReportStep(v1::Event step) override {
      const absl::MutexLock lock(test_.mutex_);
      trainer_.outbox.ReportStep(std::move(step));
    }
    void ReportLog(v1::LogCall /*call*/) override { ADD_FAILURE() << "the driver logs nothing"; }
    Orders orders() const override {
      const absl::MutexLock lock(test_.mutex_);
      return trainer_.orders;
    }
    Orders AwaitNewer(const Orders& seen, absl::Time deadline) override {
      const auto newer = [&] { return trainer_.orders != seen || seen->dismissed(); };
      const absl::MutexLock lock(test_.mutex_);
      test_.mutex_.AwaitWithDeadline(absl::Condition(&newer), deadline);
      if (trainer_.orders->dismissed()) throw Dismissed();
      return trainer_.orders;
    }
    void Listen(Listener listener) override {
      const absl::MutexLock lock(test_.mutex_);
      trainer_.listener = std::move(listener);
    }
    bool connected() const override { return true; }
    const JobId& job() const override { return test_.job_id_; }
    absl::StatusOr<std::vector<v1::Event>> ReadEvents(int64_t /*since*/) override {
      return absl::UnimplementedError("the driver has no trackers");
    }
    std::shared_ptr<collective::Store> OpenStore(int64_t generation) override {
      const absl::MutexLock lock(test_.mutex_);
      return test_.stores_[generation].Open();
    }
    const std::string& address() const override { return address_; }

   private:
    Replicas& test_;
    Trainer& trainer_;
    const std::string address_ = "127.0.0.1";
  };

  void ExchangeMessages(coordinator::Job& job, const std::function<bool(int64_t)>& dies) {
    const absl::MutexLock lock(mutex_);
    v1::AttachWorkerRequest worker;
    worker.set_worker("worker");
    worker.set_name("node");
    worker.set_device("cpu");
    worker.set_slots(kTrainers);
    for (auto& [id, trainer] : trainers_) {
      *worker.add_processes() = trainer.process;
      v1::AttachTrainerRequest request;
      request.set_trainer(id.str());
      request.mutable_definition()->set_total_steps(kEpochs * kStepsPerEpoch);
      request.mutable_definition()->set_micro_batches(kTrainers);
      request.mutable_definition()->set_global_batch(kTrainers);
      trainer.outbox.Fill(*trainer.orders, request);
      job.OnTrainerRequest(request, now_);
    }
    CHECK_OK(cluster_.OnWorkerRequest(worker, now_));
    for (const coordinator::JobChanges& changes : cluster_.Advance(now_).changes) {
      for (const v1::Event& event : changes.events) {
        if (event.has_rollback()) rollbacks_.push_back(event.rollback().step());
      }
    }
    for (auto& [id, trainer] : trainers_) {
      const std::optional<v1::TrainerOrders> orders = job.OrdersFor(id);
      if (!orders) continue;
      if (trainer.listener) trainer.listener(*orders);
      trainer.orders = std::make_shared<const v1::TrainerOrders>(*orders);
    }
    for (auto orders = cluster_.WorkerOrders();
         const v1::Assignment& assignment : orders[WorkerId("worker")].assignments()) {
      const auto [entry, is_new] = trainers_.try_emplace(TrainerId(assignment.trainer()));
      if (!is_new) continue;
      entry->second.process.set_trainer(assignment.trainer());
      entry->second.thread = std::thread([this, &trainer = entry->second, &dies] {
        try {
          trainer.result = Drive(std::make_unique<Client>(*this, trainer), dies);
        } catch (const Dismissed&) {
          trainer.result.reset();
        }
        const absl::MutexLock end_lock(mutex_);
        trainer.process.mutable_end()->set_signal(trainer.result ? 0 : SIGKILL);
      });
    }
  }

  const test::TemporaryFolder folder_;
  const JobId job_id_{"job"};
  absl::Time now_ = absl::UnixEpoch();
  coordinator::Cluster cluster_{{}, now_};
  // The mutex guards the stores' map and the trainers, apart from their threads and results.
  absl::Mutex mutex_;
  std::map<int64_t, test::MemoryStores> stores_;
  std::map<TrainerId, Trainer> trainers_;
};

TEST_F(Replicas, OneDiesInEachEpoch_AllEndOnTheUndisturbedWeights) {
  std::atomic<bool> first_died = false;
  std::atomic<bool> second_died = false;
  const std::vector<at::Tensor> results = RunJob([&](int64_t step) {
    return (step == 2 && !first_died.exchange(true)) || (step == 10 && !second_died.exchange(true));
  });
  ASSERT_EQ(results.size(), kTrainers);
  for (const at::Tensor& weights : results) EXPECT_TRUE(weights.equal(Expected()));
  EXPECT_THAT(rollbacks_, testing::IsEmpty());
}

TEST_F(Replicas, AllDieAfterARequestedSave_TheJobGoesOnFromThatCheckpoint) {
  std::atomic<int> deaths = 0;
  // They die together, or else a survivor would pass its state on to the replacements.
  std::latch together(kTrainers);
  const std::vector<at::Tensor> results = RunJob([&](int64_t step) {
    if (step != 6 || deaths++ >= kTrainers) return false;
    together.arrive_and_wait();
    return true;
  });
  ASSERT_EQ(results.size(), kTrainers);
  for (const at::Tensor& weights : results) EXPECT_TRUE(weights.equal(Expected()));
  EXPECT_THAT(rollbacks_, testing::ElementsAre(4));
}

}  // namespace
}  // namespace lockstep::engine
