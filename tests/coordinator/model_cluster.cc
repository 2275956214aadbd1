#include "tests/coordinator/model_cluster.h"

#include <algorithm>
#include <set>

#include <absl/log/check.h>

namespace lockstep::coordinator {

void ModelCluster::AddNode(const std::string& name, int slots, const std::string& device,
                           const std::map<std::string, std::string>& labels) {
  v1::AttachWorkerRequest& worker = workers_[name];
  worker.set_worker(name);
  worker.set_name(name);
  worker.set_device(device);
  worker.set_slots(slots);
  worker.mutable_labels()->insert(labels.begin(), labels.end());
  CHECK_OK(cluster_->OnWorkerRequest(worker, now_));
}

void ModelCluster::Submit(const std::string& name, const JobOptions& options) {
  v1::SubmitJobRequest request;
  v1::JobSpec& spec = *request.mutable_spec();
  spec.set_name(name);
  spec.add_command("train");
  spec.set_recovery(options.per_node ? "restart" : "in_place");
  spec.set_priority(options.priority);
  spec.set_device(options.device);
  spec.mutable_labels()->insert(options.labels.begin(), options.labels.end());
  spec.mutable_workers()->set_min(options.min);
  spec.mutable_workers()->set_max(options.max);
  if (options.per_node) spec.mutable_workers()->set_per_node(*options.per_node);
  spec.mutable_checkpoint()->set_dir("/" + name);
  CHECK_OK(cluster_->Submit(JobId(name), request, now_));
  jobs_[name].options = options;
  submitted_.push_back(name);
  Advance();
}

void ModelCluster::Advance() {
  for (const JobChanges& changes : cluster_->Advance(now_).changes) {
    Model& model = jobs_.at(changes.job.str());
    if (changes.record) model.record = *changes.record;
    model.progress = changes.progress;
    for (const v1::Event& event : changes.events) {
      std::string word = event.scheduling().action();
      if (event.has_rollback()) word = "rollback";
      if (event.has_checkpoint()) word = "checkpoint";
      if (event.has_resumed()) word = "restored";
      if (event.has_generation() && !model.options.per_node) model.step = event.generation().step();
      if (!word.empty()) absl::StrAppend(&model.history, model.history.empty() ? "" : " ", word);
    }
  }
}

void ModelCluster::Pass(int ticks) {
  for (; ticks > 0; --ticks) {
    now_ += absl::Seconds(1);
    auto orders = cluster_->WorkerOrders();
    for (auto [name, worker] : workers_) {
      std::set<int> slots;
      for (const v1::Assignment& assignment : orders[WorkerId(name)].assignments()) {
        CHECK(assignment.slot() < worker.slots() && slots.insert(assignment.slot()).second);
        v1::TrainerProcess& process = *worker.add_processes();
        process.set_trainer(assignment.trainer());
        process.set_pid(1);
        process.set_master_port(1);
        if (assignment.stop_signal() != 0) process.mutable_end()->set_stopped(true);
        Model& model = jobs_.at(assignment.job());
        Job& job = *cluster_->FindJob(JobId(assignment.job()));
        if (!model.options.per_node && !model.frozen) Act(job, model, assignment.trainer());
        if (model.options.per_node && assignment.rank() == 0) ++model.step;
        if (model.step >= model.options.steps) job.Cancel(/*at_once=*/true, now_);
      }
      CHECK_OK(cluster_->OnWorkerRequest(worker, now_));
    }
    Advance();
  }
}

void ModelCluster::Act(Job& job, Model& model, const std::string& trainer) {
  v1::TrainerStatus& status = trainers_[trainer];
  v1::AttachTrainerRequest request;
  const v1::TrainerOrders orders = job.OrdersFor(TrainerId(trainer)).value_or(v1::TrainerOrders());
  if (!status.has_epoch()) {
    if (orders.has_restore() || orders.has_epoch()) status.set_epoch(0);
    status.set_phase(status.has_epoch() ? v1::PHASE_HALTED : v1::PHASE_STARTING);
    if (orders.has_restore()) {
      status.mutable_restored()->set_run(1);
      const auto& saved = *status.mutable_restored()->mutable_checkpoints() =
          orders.restore().committed();
      *status.mutable_holding()->mutable_position() =
          saved.empty() ? v1::Position() : saved.rbegin()->position();
    }
  } else if (orders.seat().generation() > status.halted_after()) {
    const bool halts = orders.halt() != v1::HALT_UNSPECIFIED;
    status.set_phase(halts ? v1::PHASE_HALTED : v1::PHASE_TRAINING);
    if (halts) status.set_halted_after(orders.seat().generation());
    if (!halts && orders.leads()) {
      v1::StepEvent& step = *request.add_steps()->mutable_step();
      step.set_generation(orders.seat().generation());
      step.set_step(++model.step);
    }
    status.mutable_holding()->set_generation(orders.seat().generation());
    status.mutable_holding()->mutable_position()->set_step(model.step);
  }
  v1::CheckpointStatus& done = *status.mutable_checkpoints();
  if (orders.checkpoints().save_now() && !orders.checkpoints().lease().empty()) {
    done.mutable_written()->set_lease(orders.checkpoints().lease());
    done.mutable_written()->set_folder(orders.checkpoints().lease());
    *done.mutable_written()->mutable_position() = status.holding().position();
  }
  done.set_marked(orders.checkpoints().mark());
  *done.mutable_pruned() = orders.checkpoints().prune();
  status.set_sequence(status.sequence() + 1);
  request.set_trainer(trainer);
  *request.mutable_status() = status;
  job.OnTrainerRequest(request, now_);
}

void ModelCluster::RestartCoordinator() {
  cluster_ = std::make_unique<Cluster>(Timeouts(), now_);
  for (const std::string& name : submitted_)
    cluster_->LoadJob(jobs_.at(name).record, jobs_.at(name).progress, now_);
  Advance();
}

std::string ModelCluster::Places(const std::string& job) {
  std::string places;
  for (const auto& [id, trainer] : cluster_->FindJob(JobId(job))->trainers())
    places += trainer.lost() ? "" : trainer.record.node();
  std::ranges::sort(places);
  return places;
}

}  // namespace lockstep::coordinator
