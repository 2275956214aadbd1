#include "tests/simulation/simulation.h"

#include <csignal>
#include <functional>
#include <iostream>
#include <memory>
#include <set>
#include <vector>

#include <absl/log/check.h>
#include <absl/strings/str_cat.h>

#include "common/base/hash.h"
#include "common/job/steps.h"
#include "coordinator/core/cluster.h"
#include "tests/simulation/simulated_trainer.h"

namespace lockstep::simulation {
namespace {

constexpr char kJob[] = "job";
constexpr absl::Duration kTick = absl::Milliseconds(100);
constexpr int kTicksPerHeartbeat = 4;
constexpr int kFaultyTicks = 300;
constexpr int kTicksToRecover = 6000;
constexpr int kTickOfLastUpgrade = 1500;
constexpr int kNodes = 3;

struct Child {
  std::unique_ptr<SimulatedTrainer> trainer;
  v1::TrainerProcess process;
  int64_t frozen_until = 0;
  // This numbers the newest orders so far. A real stream never delivers older ones after them.
  int64_t last_orders = 0;
};

struct SimulatedWorker {
  std::string id;
  int exchange_version = 0;
  std::map<std::string, Child> children;
  // The worker has started these trainers, and never starts one twice.
  std::set<std::string> started;
  bool closed = false;
  int64_t frozen_until = 0;
  int64_t cut_off_until = 0;
  int64_t last_orders = 0;
};

class Simulation {
 public:
  Simulation(uint64_t seed, bool trace) : world_(seed), trace_(trace), workers_(kNodes) {
    for (int node = 0; node < kNodes; ++node) ReplaceWorker(node);
    ChooseScript();
    v1::SubmitJobRequest request;
    v1::JobSpec& spec = *request.mutable_spec();
    spec.set_name("simulated");
    spec.add_command("train");
    spec.set_recovery("in_place");
    spec.mutable_workers()->set_min(1 + world_.Below(2));
    spec.mutable_workers()->set_max(2 + world_.Below(3));
    spec.mutable_workers()->set_spares(world_.Below(2));
    spec.mutable_workers()->set_max_restarts(1000);
    spec.mutable_workers()->set_hang_timeout(2);
    spec.mutable_checkpoint()->set_dir("/out");
    spec.mutable_checkpoint()->set_every_steps(world_.Below(6));
    spec.mutable_checkpoint()->set_keep(1 + world_.Below(2));
    CHECK_OK(cluster_->Submit(JobId(kJob), request, Now()));
    Advance();
    ticks_per_fault_ = 4 + world_.Below(40);
  }

  Outcome Run() {
    for (; !world_.violation && !job().finished() && tick_ < kFaultyTicks + kTicksToRecover;
         ++tick_) {
      world_.faulty = tick_ < kFaultyTicks;
      if (world_.faulty && world_.OneIn(ticks_per_fault_)) InjectFault();
      if (!world_.faulty && tick_ % 10 == 0) Reopen();
      if (upgrades_ && tick_ == kTickOfLastUpgrade) FinishUpgrade();
      for (int node = 0; node < kNodes; ++node) MoveWorker(node);
      while (!network_.empty() && network_.begin()->first <= tick_) {
        network_.extract(network_.begin()).mapped()();
      }
      if (tick_ >= stalled_until_) Advance();
    }
    if (!world_.violation) CheckEnd();
    outcome_.violation = world_.violation;
    outcome_.digest = hasher_.Hex();
    return outcome_;
  }

 private:
  absl::Time Now() const { return absl::UnixEpoch() + tick_ * kTick; }
  coordinator::Job& job() { return *cluster_->FindJob(JobId(kJob)); }
  static std::string NameOf(int node) { return absl::StrCat("node", node); }

  void ChooseScript() {
    Script& script = world_.script;
    if (world_.OneIn(3)) script.earlier_passes = 1 + world_.Below(2);
    if (world_.OneIn(3)) script.last_step = 1 + world_.Below(kTotalSteps);
    if (world_.OneIn(3)) script.skipped_remainder = world_.Below(7);
    if (world_.OneIn(2)) script.saved_remainder = world_.Below(5);
    script.saves_after_epochs = world_.OneIn(3);
    script.only_leader_saves = world_.OneIn(2);
    world_.hashes_late = world_.OneIn(2);
    Note(absl::StrCat("SCRIPT ends at step ", script.last_step, ", has ", script.earlier_passes,
                      " earlier passes, skips steps 7n+", script.skipped_remainder,
                      ", saves at steps 5n+", script.saved_remainder,
                      script.saves_after_epochs ? " and after epochs" : "",
                      script.only_leader_saves ? " on the leader" : "",
                      world_.hashes_late ? ", hashes late" : ""));
  }

  void Note(const std::string& text) {
    hasher_.Add(text);
    if (trace_) std::cout << tick_ << ": " << text << '\n';
  }

  // Sends a message between the coordinator and a process on `node`.
  void Transmit(int node, const std::function<void()>& deliver) {
    if (tick_ < workers_[node].cut_off_until) return;
    int copies = 1;
    if (world_.faulty && world_.OneIn(10)) copies = 2 * world_.Below(2);
    for (; copies > 0; --copies) {
      network_.emplace(
          tick_ + (world_.faulty && world_.OneIn(10) ? world_.Below(20) : world_.Below(2)),
          deliver);
    }
  }

  void SendToCoordinator(int node, const std::function<void()>& handle) {
    Transmit(node, [this, handle, life = coordinator_lives_] {
      if (life != coordinator_lives_ || tick_ < stalled_until_) return;
      handle();
      // The event loop advances after each batch of messages, however those fall.
      if (world_.OneIn(4)) Advance();
    });
  }

  void ReplaceWorker(int node) {
    SimulatedWorker& worker = workers_[node];
    for (auto& [id, child] : worker.children) End(child, SIGKILL, node);
    if (cluster_ != nullptr && world_.OneIn(2)) cluster_->OnWorkerDisconnect(WorkerId(worker.id));
    worker = {.id = absl::StrCat("worker", ++workers_started_),
              .exchange_version = upgrades_ ? world_.Below(2) : 1,
              .frozen_until = tick_ + world_.Below(40)};
  }

  void End(Child& child, int signal, int node) {
    if (child.trainer == nullptr) return;
    child.trainer->CloseGroup();
    child.trainer.reset();
    child.process.mutable_end()->set_signal(signal);
    SendToCoordinator(
        node, [this, id = child.process.trainer()] { job().OnTrainerDisconnect(TrainerId(id)); });
  }

  void InjectFault() {
    const int node = world_.Below(kNodes);
    SimulatedWorker& worker = workers_[node];
    Child* child = nullptr;
    if (!worker.children.empty()) {
      child = &std::next(worker.children.begin(),
                         world_.Below(static_cast<int>(worker.children.size())))
                   ->second;
      if (child->trainer == nullptr) child = nullptr;
    }
    const int64_t until = tick_ + 1 + world_.Below(world_.OneIn(4) ? 160 : 50);
    const std::string who = child == nullptr ? "nobody" : child->process.trainer();
    const std::vector<std::pair<std::string, std::function<void()>>> faults{
        {"kill " + who,
         [&] {
           if (child != nullptr) End(*child, SIGKILL, node);
         }},
        {"freeze " + who,
         [&] {
           if (child != nullptr) child->frozen_until = until;
         }},
        {"hang " + who,
         [&] {
           if (child != nullptr) child->trainer->Hang();
         }},
        {"stick " + who,
         [&] {
           if (child != nullptr) child->trainer->Stick();
         }},
        {"break the stream of " + who, [&] { job().OnTrainerDisconnect(TrainerId(who)); }},
        {"kill " + NameOf(node), [&] { ReplaceWorker(node); }},
        {"freeze " + NameOf(node), [&] { worker.frozen_until = until; }},
        {"cut off " + NameOf(node), [&] { worker.cut_off_until = until; }},
        {"drain or reopen " + NameOf(node),
         [&] { cluster_->DrainNode(NameOf(node), world_.OneIn(2)).IgnoreError(); }},
        {"scale", [&] { CHECK_OK(job().Scale(std::nullopt, 1 + world_.Below(4))); }},
        {"freeze the coordinator", [&] { stalled_until_ = until; }},
        {"restart the coordinator", [&] { RestartCoordinator(); }}};
    const auto& [name, inject] = faults[world_.Below(static_cast<int>(faults.size()))];
    Note(absl::StrCat("FAULT ", name, " (until ", until, ")"));
    inject();
  }

  void Reopen() {
    for (const auto status = cluster_->Describe(); const v1::NodeStatus& node : status.nodes()) {
      cluster_->DrainNode(node.name(), /*undo=*/true).IgnoreError();
    }
  }

  // Until the upgrade is finished, a job may have too few trainers of either version.
  void FinishUpgrade() {
    for (int node = 0; node < kNodes; ++node) {
      if (workers_[node].exchange_version == 0) ReplaceWorker(node);
      workers_[node].exchange_version = 1;
    }
  }

  void RestartCoordinator() {
    ++coordinator_lives_;
    cluster_ = std::make_unique<coordinator::Cluster>(coordinator::Timeouts(), Now());
    cluster_->LoadJob(stored_record_, stored_progress_, Now());
    owed_.clear();
  }

  void MoveWorker(int node) {
    SimulatedWorker& worker = workers_[node];
    if (tick_ < worker.frozen_until) return;
    const bool heartbeat = (tick_ + node) % kTicksPerHeartbeat == 0;
    v1::AttachWorkerRequest report;
    for (auto& [id, child] : worker.children) {
      if (child.trainer != nullptr && tick_ >= child.frozen_until) {
        MoveTrainer(node, child, heartbeat);
      }
      *report.add_processes() = child.process;
    }
    if (!heartbeat) return;
    report.set_worker(worker.id);
    report.set_name(NameOf(node));
    report.set_device("cpu");
    report.set_slots(2);
    report.set_closed(worker.closed);
    SendToCoordinator(node, [this, report] {
      CHECK_OK(cluster_->OnWorkerRequest(report, Now()));
      owed_.insert(report.worker());
    });
  }

  void MoveTrainer(int node, Child& child, bool heartbeat) {
    for (int moves = world_.Below(3); moves > 0; --moves) child.trainer->Move();
    if (child.trainer->exited()) return End(child, 0, node);
    if (!heartbeat && !child.trainer->has_new_status()) return;
    SendToCoordinator(node, [this, request = child.trainer->Compose()] {
      job().OnTrainerRequest(request, Now());
      owed_.insert(request.trainer());
    });
  }

  void Obey(int node, const v1::AttachWorkerResponse& orders) {
    SimulatedWorker& worker = workers_[node];
    worker.closed = orders.closed();
    std::set<std::string> assigned;
    for (const v1::Assignment& assignment : orders.assignments()) {
      assigned.insert(assignment.trainer());
      if (!worker.started.insert(assignment.trainer()).second) continue;
      Child& child = worker.children[assignment.trainer()];
      child.trainer = std::make_unique<SimulatedTrainer>(world_, TrainerId(assignment.trainer()),
                                                         worker.exchange_version);
      child.process.set_trainer(assignment.trainer());
      child.frozen_until = tick_ + world_.Below(8);
    }
    for (auto& [id, child] : worker.children) {
      if (!assigned.contains(id)) End(child, SIGTERM, node);
    }
    std::erase_if(worker.children,
                  [&](const auto& entry) { return !assigned.contains(entry.first); });
  }

  // Does what the event loop does in a round: it decides, stores, and only then answers.
  void Advance() {
    const coordinator::Cluster::Effects effects = cluster_->Advance(Now());
    for (const coordinator::JobChanges& changes : effects.changes) {
      if (changes.record) stored_record_ = *changes.record;
      stored_progress_ = changes.progress;
      for (const v1::Event& event : changes.events) CheckEvent(event);
    }
    CheckCoordinator();
    for (int node = 0; node < kNodes; ++node)
      SendOrders(node, !effects.jobs_with_new_orders.empty());
    owed_.clear();
  }

  void SendOrders(int node, bool reordered) {
    const SimulatedWorker& worker = workers_[node];
    if (owed_.contains(worker.id)) {
      Transmit(node,
               [this, node, id = worker.id, orders = cluster_->WorkerOrders()[WorkerId(worker.id)],
                number = ++orders_sent_] {
                 SimulatedWorker& target = workers_[node];
                 if (target.id != id || tick_ < target.frozen_until || number <= target.last_orders)
                   return;
                 target.last_orders = number;
                 Obey(node, orders);
               });
    }
    for (const auto& [id, child] : worker.children) {
      if (!reordered && !owed_.contains(id)) continue;
      std::optional<v1::TrainerOrders> orders = job().OrdersFor(TrainerId(id));
      if (!orders) continue;
      world_.Require(orders->seat().generation() <= stored_record_.generation().number(),
                     "a generation was told before it was stored");
      Transmit(node, [this, node, id, orders = *std::move(orders), number = ++orders_sent_] {
        const auto found = workers_[node].children.find(id);
        if (found == workers_[node].children.end()) return;
        Child& target = found->second;
        if (target.trainer == nullptr || number <= target.last_orders) return;
        target.last_orders = number;
        target.trainer->Receive(orders);
      });
    }
  }

  void CheckEvent(const v1::Event& event) {
    ++outcome_.events[std::string(
        v1::Event::descriptor()->FindFieldByNumber(event.kind_case())->name())];
    Note(trace_ ? absl::StrCat(event) : event.SerializeAsString());
    world_.Require(event.seq() == ++last_seq_, "the events have a gap");
    if (event.has_generation()) {
      world_.Require(event.generation().generation() == ++generation_,
                     "the generations have a gap");
      // Steps that only lost trainers knew of cannot be reported.
      last_step_ = event.generation().step();
    } else if (event.has_rollback()) {
      last_step_ = event.rollback().step();
    } else if (event.has_step() || event.has_skipped()) {
      const auto [generation, step] = GenerationAndStep(event);
      world_.Require(generation == generation_, "a step of an old generation was recorded");
      world_.Require(step == ++last_step_, "a step was reported twice or out of order");
    } else if (event.has_eval()) {
      constexpr double kMean = ((1U << kEvaluationBatches) - 1.0) / kEvaluationBatches;
      world_.Require(event.eval().scores().values().at("loss") == kMean,
                     "an evaluation batch did not count once");
    } else if (event.has_epoch()) {
      epochs_.insert(event.epoch().epoch());
    } else if (event.has_warning()) {
      world_.Require(event.warning().message().find("differed") == std::string::npos,
                     "members differed at a barrier");
    }
  }

  void CheckCoordinator() {
    for (const v1::CheckpointRef& kept : stored_record_.ledger().kept()) {
      const auto found = world_.disk.find(kept.lease());
      world_.Require(found != world_.disk.end() && found->second.marked,
                     "a committed checkpoint is gone");
    }
    std::set<std::pair<std::string, int>> slots;
    for (const auto& [id, trainer] : job().trainers()) {
      world_.Require(slots.emplace(trainer.record.worker(), trainer.record.slot()).second,
                     "two trainers share a slot");
    }
  }

  void ShowTrainers() {
    for (const auto& [id, trainer] : job().trainers()) {
      Note(absl::StrCat(trainer.record, " says ", trainer.status, " and is told ",
                        job().OrdersFor(id).value_or(v1::TrainerOrders())));
    }
  }

  void CheckEnd() {
    const v1::JobStatus status = job().Describe(Now());
    if (status.state() != v1::JOB_STATE_SUCCEEDED) {
      if (trace_) ShowTrainers();
      world_.violation =
          absl::StrCat("the job did not succeed once the faults had stopped; it waits for ",
                       status.waiting_for(), status.error());
      return;
    }
    const FakeState& result =
        world_.disk.at(stored_record_.ledger().kept().rbegin()->lease()).state;
    const Script& script = world_.script;
    world_.Require(result.steps == script.last_step && result.epoch_ends == script.epochs(),
                   "the final checkpoint is not of the final state");
    world_.Require(world_.leader_ended_script, "no leader ran the script to its end");
    world_.Require(status.step() == script.last_step && std::ssize(epochs_) == script.epochs(),
                   "a step or an epoch was never announced");
    // A call of `save` is lost with its caller, so only one that all trainers make must show. The
    // one in the body that ends the loop goes into the final checkpoint.
    for (int64_t step = 1; step <= script.last_step && !script.only_leader_saves; ++step) {
      world_.Require(!script.Saves(step) || world_.saved_tags.contains(absl::StrCat("step", step)),
                     "a call of save gave no checkpoint");
    }
  }

  World world_;
  const bool trace_;
  // Whether each new worker has either of two exchange versions.
  const bool upgrades_ = world_.OneIn(4);
  int64_t tick_ = 0;
  int ticks_per_fault_ = 1;
  std::multimap<int64_t, std::function<void()>> network_;
  int64_t orders_sent_ = 0;

  int coordinator_lives_ = 0;
  int64_t stalled_until_ = 0;
  std::unique_ptr<coordinator::Cluster> cluster_ =
      std::make_unique<coordinator::Cluster>(coordinator::Timeouts(), Now());
  coordinator::JobRecord stored_record_;
  coordinator::ProgressRecord stored_progress_;
  // The workers and trainers whose requests await an answer.
  std::set<std::string> owed_;

  int workers_started_ = 0;
  std::vector<SimulatedWorker> workers_;

  int64_t last_seq_ = 0;
  int64_t generation_ = 0;
  int64_t last_step_ = 0;
  std::set<int64_t> epochs_;
  Hasher hasher_;
  Outcome outcome_;
};

}  // namespace

Outcome Simulate(uint64_t seed, bool trace) { return Simulation(seed, trace).Run(); }

}  // namespace lockstep::simulation
