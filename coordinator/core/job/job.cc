#include "coordinator/core/job/job.h"

#include <algorithm>
#include <utility>

#include <absl/log/check.h>

#include "common/base/messages.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/assignment.h"
#include "common/job/job_spec.h"
#include "common/net/protocol.h"
#include "coordinator/core/job/arguments.h"
#include "coordinator/core/job/in_place/in_place_recovery.h"
#include "coordinator/core/job/latest_figures.h"
#include "coordinator/core/job/profile.h"
#include "coordinator/core/job/restart/restart_recovery.h"

namespace lockstep::coordinator {
namespace {

void Evict(Trainer& trainer) {
  trainer.record.set_evicted(true);
  trainer.leaving = true;
}

}  // namespace

Job::Job(JobRecord record, ProgressRecord progress, const Timeouts& timeouts, absl::Time now)
    : id_(record.id()),
      timeouts_(timeouts),
      record_(std::move(record)),
      spec_(*record_.mutable_spec()),
      lifecycle_(record_),
      roster_(record_, now),
      node_filter_(spec_, lifecycle_, roster_, timeouts_.node_backoff),
      queue_entry_(record_, lifecycle_, roster_, timeouts_.aging),
      event_log_(id_, std::move(progress)) {
  record_.clear_trainers();
  if (recovers_in_place()) {
    recovery_ = MakeInPlaceRecovery();
  } else {
    recovery_ =
        std::make_unique<RestartRecovery>(record_, lifecycle_, roster_, node_filter_, event_log_);
  }
}

std::unique_ptr<InPlaceRecovery> Job::MakeInPlaceRecovery() {
  return std::make_unique<InPlaceRecovery>(record_, timeouts_, lifecycle_, roster_, node_filter_,
                                           event_log_);
}

void Job::SwitchToInPlaceRecovery(absl::Time now) {
  recovery_.reset();
  record_.clear_gang();
  record_.clear_snapshots();
  std::unique_ptr<InPlaceRecovery> in_place = MakeInPlaceRecovery();
  in_place->TakeOverGang(now);
  recovery_ = std::move(in_place);
}

void Job::OnTrainerRequest(const v1::AttachTrainerRequest& request, absl::Time now) {
  Trainer* trainer = roster_.Find(TrainerId(request.trainer()));
  if (trainer == nullptr) return;
  if (recovery_->GivesWayTo(*trainer)) SwitchToInPlaceRecovery(now);
  if (!finished()) recovery_->OnTrainerRequest(*trainer, request, now);
  ConcludeIfEnded(now);
}

void Job::OnTrainerDisconnect(const TrainerId& id) {
  if (Trainer* trainer = roster_.Find(id)) trainer->disconnected = true;
}

void Job::OnTrainerFailure(const v1::ReportFailureRequest& failure, absl::Time now) {
  Trainer* trainer = roster_.Find(TrainerId(failure.trainer()));
  if (trainer == nullptr) return;
  if (failure.permanent()) {
    recovery_->OnPermanentFailure(*trainer, Clipped(failure.message(), kMessageBytes), now);
  } else if (trainer->failure.empty()) {
    trainer->failure = Clipped(failure.message(), kMessageBytes);
    trainer->traceback = Clipped(failure.traceback(), kTracebackBytes);
    recovery_->OnFailure(*trainer, now);
  }
  ConcludeIfEnded(now);
}

void Job::OnProcess(const v1::TrainerProcess& process, absl::Time now) {
  Trainer* trainer = roster_.Find(TrainerId(process.trainer()));
  if (trainer == nullptr) return;
  trainer->record.set_pid(process.pid());
  recovery_->OnProcess(*trainer, process, now);
  ConcludeIfEnded(now);
}

void Job::Advance(const Nodes& nodes, absl::Time now) {
  if (finished()) return;
  const int64_t generation = record_.generation().number();
  recovery_->Advance(nodes, now);
  if (record_.generation().number() > generation) queue_entry_.OnGenerationBegan(now);
  ConcludeIfEnded(now);
}

void Job::Fail(const std::string& error, absl::Time now) {
  lifecycle_.Fail(error);
  ConcludeIfEnded(now);
}

void Job::ConcludeIfEnded(absl::Time now) {
  if (!lifecycle_.ended() || record_.has_outcome()) return;
  v1::FinishedEvent& outcome = *record_.mutable_outcome() = lifecycle_.outcome();
  record_.set_finish_time(UnixSeconds(now));
  outcome.set_step(event_log_.progress().step());
  if (outcome.has_traceback())
    lifecycle_.SetLastFailure(MakeFailure(outcome.error(), outcome.traceback(), UnixSeconds(now)));
  recovery_->OnEnd(outcome);
  event_log_.Finish(outcome, now);
  roster_.Clear();
}

absl::Status Job::CheckUnfinished() const {
  return finished() ? absl::FailedPreconditionError(absl::StrCat("job ", id_, " has ended"))
                    : absl::OkStatus();
}

void Job::Cancel(bool at_once, absl::Time now, int signal) {
  if (finished()) return;
  lifecycle_.RequestCancel();
  recovery_->OnCancel(signal);
  if (at_once) lifecycle_.End(v1::JOB_STATE_CANCELLED);
  ConcludeIfEnded(now);
}

absl::Status Job::Scale(std::optional<int> min, std::optional<int> max) {
  RETURN_IF_ERROR(CheckUnfinished());
  if (record_.snapshots().world_size() > 0) {
    return absl::FailedPreconditionError(absl::StrCat(
        "job ", id_, " keeps its size, since its snapshots hold the state of each rank"));
  }
  v1::JobSpec spec = spec_;
  v1::WorkersSpec& workers = *spec.mutable_workers();
  workers.set_min(min.value_or(std::clamp(max.value_or(workers.min()), 1, workers.min())));
  workers.set_max(max.value_or(std::max(workers.max(), workers.min())));
  if (const auto fault = CompleteJobSpec(spec)) return BadInput(fault->message);
  if (!record_.has_submitted_max()) record_.set_submitted_max(spec_.workers().max());
  *record_.mutable_spec() = std::move(spec);
  from_spec_.reset();
  return absl::OkStatus();
}

absl::Status Job::Pause(absl::Time now) {
  RETURN_IF_ERROR(CheckUnfinished());
  if (lifecycle_.paused()) return absl::OkStatus();
  lifecycle_.SetPaused(true);
  AnnounceScheduling("paused", "on request", now);
  GiveUpAllSlots("the job was paused");
  return absl::OkStatus();
}

absl::Status Job::Resume(absl::Time now) {
  RETURN_IF_ERROR(CheckUnfinished());
  if (lifecycle_.paused()) AnnounceScheduling("resumed", "on request", now);
  lifecycle_.SetPaused(false);
  return absl::OkStatus();
}

absl::Status Job::AskForTimelines() {
  if (RequestTimelines(roster_)) return absl::OkStatus();
  const char* reason = "has no trainers at work";
  if (IsTorchrunScript()) reason = "is a script for torchrun, whose steps Lockstep cannot see";
  if (finished()) reason = "has ended; profile a job while it trains";
  return absl::FailedPreconditionError(absl::StrCat("job ", id_, " ", reason));
}

bool Job::AwaitsTimelines() const { return coordinator::AwaitsTimelines(roster_); }

v1::ProfileJobResponse Job::Profile() const { return CollectTimelines(roster_); }

Demand Job::SlotDemand() const {
  Demand demand = recovery_->SlotDemand();
  if (!lifecycle_.Competes()) demand.shortfall = demand.wanted = 0;
  return demand;
}

Slots Job::HeldSlots(absl::Time now) const {
  return lifecycle_.Competes() && !lifecycle_.suspended() ? recovery_->HeldSlots(now) : Slots();
}

bool Job::IsVacating(const Trainer& trainer) const {
  return lifecycle_.training() && !trainer.lost() &&
         (trainer.leaving || trainer.record.evicted() || lifecycle_.cancelling());
}

bool Job::Place(std::vector<Offer> offers, absl::Time now) {
  CHECK(lifecycle_.Competes());
  const int64_t placed = roster_.placed();
  // Only the nodes of a launch differ in this.
  std::ranges::stable_sort(offers, {}, [](const Offer& offer) { return offer.node->launch_order; });
  recovery_->Place(std::move(offers), now);
  if (roster_.placed() == placed) return false;
  if (lifecycle_.suspended()) queue_entry_.OnStartedAgain(!IsTorchrunScript(), now);
  lifecycle_.SetSuspended(false);
  return true;
}

bool Job::MayBeShrunkBy(const Job& other, absl::Time now) const {
  return recovery_->CanShrink() && other.queue_entry_.MayShrink(queue_entry_, now);
}

void Job::Shrink(const std::vector<TrainerId>& trainers, const Job& winner, absl::Time now) {
  CHECK(recovery_->CanShrink());
  const std::string reason =
      absl::StrCat("job ", winner.spec_.name(), " takes ", trainers.size(), " of its slots");
  AnnounceScheduling("shrunk", reason, now);
  queue_entry_.OnShrunk(now);
  for (const TrainerId& id : trainers) {
    Trainer& trainer = roster_.at(id);
    Evict(trainer);
    if (trainer.has_rank()) recovery_->Interrupt(reason);
  }
}

void Job::Suspend(const Job& winner, absl::Time now) {
  const std::string reason = absl::StrCat("job ", winner.spec_.name(), " takes its slots");
  AnnounceScheduling("suspended", reason, now);
  GiveUpAllSlots(reason);
}

void Job::GiveUpAllSlots(const std::string& reason) {
  lifecycle_.SetSuspended(true);
  if (roster_.empty()) return;
  for (Trainer* trainer : roster_.All()) Evict(*trainer);
  recovery_->Interrupt(reason);
}

void Job::AnnounceScheduling(const char* action, const std::string& reason, absl::Time now) {
  v1::SchedulingEvent& event = *event_log_.Add(now).mutable_scheduling();
  event.set_action(action);
  event.set_reason(reason);
}

std::optional<v1::TrainerOrders> Job::OrdersFor(const TrainerId& id) const {
  v1::TrainerOrders orders;
  const auto found = trainers().find(id);
  if (found == trainers().end()) {
    orders.set_dismissed(true);
    return orders;
  }
  const Trainer& trainer = found->second;
  if (!trainer.heard()) return std::nullopt;
  const ProgressRecord& progress = event_log_.progress();
  orders.set_heartbeat_ms(timeouts_.heartbeat_interval_ms(trainers().size()));
  orders.set_recorded_step(progress.step());
  if (progress.has_last_log()) *orders.mutable_recorded_log() = progress.last_log();
  orders.set_tracked_seq(progress.tracked_seq());
  orders.set_timeline_spans(trainer.timeline_spans);
  recovery_->CompleteOrders(trainer, orders);
  return orders;
}

v1::Assignment Job::CommonAssignment() const {
  if (!from_spec_) from_spec_ = AssignmentFromSpec(spec_);
  v1::Assignment assignment = *from_spec_;
  assignment.set_job(id_.str());
  assignment.set_has_code(record_.has_code());
  auto& environment = *assignment.mutable_environment();
  environment[kJobVariable] = id_.str();
  environment[kMaxTrainersVariable] =
      absl::StrCat(record_.has_submitted_max() ? record_.submitted_max() : spec_.workers().max());
  environment[kFreshVariable] = record_.fresh() ? "1" : "0";
  return assignment;
}

std::optional<v1::Assignment> Job::StandbyAssignment() const {
  if (!IsTorchrunScript() || !lifecycle_.Competes() || lifecycle_.suspended() ||
      record_.gang().number() == 0) {
    return std::nullopt;
  }
  return CommonAssignment();
}

std::optional<v1::Assignment> Job::AssignmentOf(const Trainer& trainer) const {
  v1::Assignment assignment = CommonAssignment();
  assignment.set_trainer(trainer.id.str());
  assignment.set_slot(trainer.record.slot());
  assignment.set_rank(trainer.record.rank());
  (*assignment.mutable_environment())[kTrainerVariable] = trainer.id.str();
  if (!recovery_->CompleteAssignment(trainer, assignment)) return std::nullopt;
  return assignment;
}

v1::JobStatus Job::Describe(absl::Time now, bool brief) const {
  if (!spec_description_) spec_description_ = DescribeSpec(spec_);
  v1::JobStatus status = *spec_description_;
  const ProgressRecord& progress = event_log_.progress();
  const Demand demand = SlotDemand();
  status.set_id(id_.str());
  status.set_name(spec_.name());
  status.set_submit_time(record_.submit_time());
  status.set_priority(spec_.priority());
  status.set_wanted_slots(demand.wanted);
  status.set_checkpoint_dir(spec_.checkpoint().dir());
  status.set_step(progress.step());
  if (progress.step_seconds() > 0) status.set_step_seconds(progress.step_seconds());
  if (progress.has_loss()) status.set_loss(progress.loss());
  DescribeLatestFigures(progress, status);
  if (lifecycle_.last_failure()) *status.mutable_last_failure() = *lifecycle_.last_failure();
  recovery_->CompleteStatus(status, now);

  if (finished()) {
    status.set_state(record_.outcome().state());
    status.clear_waiting_for();
    if (record_.outcome().has_error()) status.set_error(record_.outcome().error());
    return status;
  }
  if (lifecycle_.paused() && lifecycle_.training())
    status.set_state(roster_.empty() && !recovery_->IsSaving() ? v1::JOB_STATE_PAUSED
                                                               : v1::JOB_STATE_RUNNING);
  const std::string& obstacle = queue_entry_.obstacle().text;
  if (lifecycle_.paused() && roster_.empty()) {
    status.set_waiting_for("'lockstep resume'");
  } else if (!obstacle.empty() && !demand.searching_for_checkpoint) {
    if (status.waiting_for().empty()) status.set_waiting_for("free slots");
    absl::StrAppend(status.mutable_waiting_for(), "; ", obstacle);
  }

  for (const auto& [id, trainer] : trainers()) {
    if (trainer.has_rank()) status.set_world_size(status.world_size() + 1);
    if (!brief) *status.add_trainers() = trainer.Summarize(timeouts_.heartbeat);
  }
  std::stable_sort(
      status.mutable_trainers()->pointer_begin(), status.mutable_trainers()->pointer_end(),
      [](const v1::TrainerSummary* a, const v1::TrainerSummary* b) {
        return std::pair(!a->has_rank(), a->rank()) < std::pair(!b->has_rank(), b->rank());
      });
  return status;
}

std::optional<JobChanges> Job::TakeChanges() {
  CHECK_EQ(lifecycle_.ended(), record_.has_outcome()) << "job " << id_ << " was not concluded";
  event_log_.UpdateFigures(record_);
  lifecycle_.Save(record_);
  roster_.Save(record_);
  queue_entry_.Save(record_);
  recovery_->Save(record_);
  // This runs in every round, so it borrows the trainers' records instead of copying them.
  auto& borrowed = *record_.mutable_trainers();
  for (Trainer* trainer : roster_.All()) borrowed.UnsafeArenaAddAllocated(&trainer->record);
  std::optional<JobRecord> changed;
  if (std::string bytes = SortedBytes(record_); bytes != stored_record_) {
    stored_record_ = std::move(bytes);
    changed = record_;
    roster_.NoteNewOrders();
  }
  borrowed.UnsafeArenaExtractSubrange(0, borrowed.size(), nullptr);
  if (!changed && Same(event_log_.progress(), stored_progress_)) return std::nullopt;

  stored_progress_ = event_log_.progress();
  return JobChanges{.job = id_,
                    .record = std::move(changed),
                    .progress = stored_progress_,
                    .events = event_log_.TakeEvents()};
}

}  // namespace lockstep::coordinator
