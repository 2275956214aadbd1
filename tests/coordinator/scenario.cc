#include "tests/coordinator/scenario.h"

#include <absl/log/check.h>
#include <absl/strings/str_format.h>

namespace lockstep::coordinator {

Scenario::Scenario() : cluster_(std::make_unique<Cluster>(Timeouts(), now_)) {}

TrainerId Scenario::Id(int trainer) { return TrainerId(absl::StrFormat("%v.%08d", kJob, trainer)); }

void Scenario::Advance() {
  for (const JobChanges& changes : cluster_->Advance(now_).changes) {
    if (changes.job != kJob) continue;
    if (changes.record) stored_record_ = *changes.record;
    stored_progress_ = changes.progress;
    events_.insert(events_.end(), changes.events.begin(), changes.events.end());
  }
}

void Scenario::AddNode(const std::string& name, int slots, const std::string& device) {
  v1::AttachWorkerRequest& worker = workers_[name];
  worker.set_worker(name);
  worker.set_name(name);
  worker.set_device(device);
  worker.set_slots(slots);
  worker.set_keeps_snapshots(true);
  SendHeartbeats();
}

void Scenario::DrainNode(const std::string& name) {
  workers_.at(name).set_draining(true);
  SendHeartbeats();
}

void Scenario::Submit(int min, int max, std::optional<double> connect_timeout) {
  v1::SubmitJobRequest request;
  v1::JobSpec& spec = *request.mutable_spec();
  spec.set_name("test");
  spec.add_command("train");
  spec.set_recovery("in_place");
  spec.mutable_workers()->set_min(min);
  spec.mutable_workers()->set_max(max);
  if (connect_timeout) spec.mutable_workers()->set_connect_timeout(*connect_timeout);
  spec.mutable_checkpoint()->set_dir("/out");
  spec.mutable_checkpoint()->set_keep(2);
  CHECK_OK(cluster_->Submit(kJob, request, now_));
  Advance();
}

void Scenario::SendHeartbeats() {
  for (const auto& [name, worker] : workers_) {
    if (!silent_nodes_.contains(name)) CHECK_OK(cluster_->OnWorkerRequest(worker, now_));
  }
  for (const auto& [id, status] : trainers_) {
    if (!silent_.contains(id)) Send(id);
  }
  Advance();
}

void Scenario::Pass(absl::Duration time) {
  for (const absl::Time end = now_ + time; now_ < end;) {
    now_ += absl::Milliseconds(100);
    SendHeartbeats();
  }
}

void Scenario::Stall(absl::Duration time) {
  now_ += time;
  Advance();
}

void Scenario::RestartCoordinator() {
  now_ += absl::Minutes(1);
  cluster_ = std::make_unique<Cluster>(Timeouts(), now_);
  cluster_->LoadJob(stored_record_, stored_progress_, now_);
  Advance();
  SendHeartbeats();
}

void Scenario::Send(const TrainerId& id, const std::vector<v1::Event>& steps) {
  v1::AttachTrainerRequest request;
  request.set_trainer(id.str());
  *request.mutable_definition() = definitions_[id];
  request.mutable_definition()->set_total_steps(100);
  *request.mutable_status() = trainers_.at(id);
  request.mutable_steps()->Assign(steps.begin(), steps.end());
  *request.mutable_pulse() = heartbeats_[id];
  job().OnTrainerRequest(request, now_);
}

void Scenario::Report(int trainer, const std::function<void(v1::TrainerStatus&)>& change) {
  v1::TrainerStatus& status = trainers_[Id(trainer)];
  change(status);
  status.set_sequence(status.sequence() + 1);
  Send(Id(trainer));
  Advance();
}

void Scenario::Begin(int trainer, v1::Activity activity) {
  v1::Pulse& heartbeat = heartbeats_[Id(trainer)];
  heartbeat.set_activity(activity);
  heartbeat.set_beats(heartbeat.beats() + 1);
}

void Scenario::Arrive(int trainer) {
  Report(trainer, [](auto& status) { status.set_phase(v1::PHASE_STARTING); });
  const v1::TrainerOrders orders = Orders(trainer);
  Report(trainer, [&](v1::TrainerStatus& status) {
    status.set_phase(v1::PHASE_HALTED);
    status.set_epoch(orders.epoch());
    if (!orders.has_restore()) return;
    v1::Position& position = *status.mutable_holding()->mutable_position();
    status.mutable_restored()->set_run(1);
    for (const v1::CheckpointRef& checkpoint : orders.restore().committed()) {
      position = (*status.mutable_restored()->add_checkpoints() = checkpoint).position();
    }
  });
}

void Scenario::StartAll() {
  const int count = static_cast<int>(job().trainers().size());
  for (int trainer = 1; trainer <= count; ++trainer) Arrive(trainer);
  for (int trainer = 1; trainer <= count; ++trainer) JoinGeneration(trainer);
}

void Scenario::JoinGeneration(int trainer) {
  const v1::Seat seat = Orders(trainer).seat();
  Report(trainer, [&](v1::TrainerStatus& status) {
    status.set_phase(v1::PHASE_TRAINING);
    status.clear_group_error();
    status.mutable_holding()->set_generation(seat.generation());
    *status.mutable_holding()->mutable_position() = seat.position();
  });
}

void Scenario::Halt(int trainer, int64_t step, const std::string& group_error) {
  const int64_t generation = Orders(trainer).seat().generation();
  Report(trainer, [&](v1::TrainerStatus& status) {
    status.set_phase(v1::PHASE_HALTED);
    status.set_halted_after(generation);
    status.set_group_error(group_error);
    status.mutable_holding()->mutable_position()->set_step(step);
  });
}

void Scenario::ReachBarrier(int trainer, int64_t step, const std::string& hash) {
  Report(trainer, [&](v1::TrainerStatus& status) {
    status.set_phase(v1::PHASE_AT_BARRIER);
    status.set_state_hash(hash);
    status.mutable_holding()->mutable_position()->set_step(step);
  });
}

void Scenario::ReachEnd(int trainer, int64_t step) {
  Report(trainer, [&](v1::TrainerStatus& status) {
    status.set_phase(v1::PHASE_AT_END);
    status.mutable_holding()->mutable_position()->set_step(step);
    status.mutable_holding()->mutable_position()->set_closed(true);
  });
}

void Scenario::ReportSteps(int trainer, int64_t generation, int64_t first, int64_t last,
                           double first_time) {
  std::vector<v1::Event> steps;
  for (int64_t step = first; step <= last; ++step) {
    steps.emplace_back().mutable_step()->set_step(step);
    steps.back().mutable_step()->set_generation(generation);
    steps.back().set_time(first_time + static_cast<double>(step - first));
  }
  Send(Id(trainer), steps);
  Advance();
}

void Scenario::WriteCheckpoint(int trainer, int64_t step, const std::string& error) {
  const std::string lease = Orders(trainer).checkpoints().lease();
  CHECK(!lease.empty());
  Report(trainer, [&](v1::TrainerStatus& status) {
    v1::CheckpointRef& written = *status.mutable_checkpoints()->mutable_written();
    written.set_lease(lease);
    written.set_folder("folder-" + lease);
    written.mutable_position()->set_step(step);
    status.mutable_checkpoints()->set_write_error(error);
  });
}

void Scenario::MarkAndPrune(int trainer) {
  for (v1::CheckpointOrders orders = Orders(trainer).checkpoints();
       !orders.mark().empty() || !orders.prune().empty(); orders = Orders(trainer).checkpoints()) {
    Report(trainer, [&](v1::TrainerStatus& status) {
      status.mutable_checkpoints()->set_marked(orders.mark());
      *status.mutable_checkpoints()->mutable_pruned() = orders.prune();
    });
  }
}

void Scenario::Exit(int trainer, int signal, int code) {
  v1::TrainerProcess process;
  process.set_trainer(Id(trainer).str());
  process.mutable_end()->set_signal(signal);
  process.mutable_end()->set_exit_code(code);
  trainers_.erase(Id(trainer));
  job().OnProcess(process, now_);
  Advance();
}

std::vector<v1::Event> Scenario::Events(v1::Event::KindCase kind) const {
  std::vector<v1::Event> events = events_;
  std::erase_if(events, [&](const v1::Event& event) { return event.kind_case() != kind; });
  return events;
}

}  // namespace lockstep::coordinator
