// What a job's trainers, their workers and its users are told.

#include <algorithm>
#include <csignal>

#include <absl/log/check.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <google/protobuf/util/json_util.h>

#include "common/job/job_spec.h"
#include "common/net/protocol.h"
#include "coordinator/core/job/job.h"

namespace lockstep::coordinator {
namespace {

// A member below this share of the median member's speed is called slow.
constexpr double kSlow = 0.7;
// The spans in a profile, over all members; and the least that each is asked for.
constexpr int kProfileSpans = 1 << 18;
constexpr int kSpansPerMember = 64;

std::string Activity(const Trainer& trainer) {
  if (trainer.in_gang() && trainer.record.pid() > 0) return "running";
  if (trainer.lost()) return "silent";
  if (trainer.status.has_evaluation()) return "evaluating";
  if (trainer.status.awaits_save()) return "waiting for a checkpoint";
  switch (trainer.status.phase()) {
    case v1::PHASE_BETWEEN_STEPS:
      return trainer.status.has_holding() ? "between epochs" : "warming up";
    case v1::PHASE_HALTED:
      return trainer.record.member() ? "halted" : "waiting for a seat";
    case v1::PHASE_JOINING:
      return trainer.record.receives() ? "receiving the state" : "forming the group";
    case v1::PHASE_TRAINING:
      return "training";
    case v1::PHASE_AT_BARRIER:
      return "at the barrier";
    case v1::PHASE_AT_END:
      return "finishing";
    default:
      return trainer.record.attached() && !trainer.heard() ? "reattaching" : "starting";
  }
}

}  // namespace

JobFingerprint Job::OwnFacts() const {
  JobFingerprint facts{{"name", record_.spec().name()}};
  if (!record_.spec().command().empty()) {
    facts["command"] = absl::StrCat("[", absl::StrJoin(record_.spec().command(), ", "), "]");
  }
  return facts;
}

std::optional<v1::TrainerOrders> Job::OrdersFor(const TrainerId& wanted) const {
  const std::string& trainer_id = wanted.str();
  v1::TrainerOrders orders;
  const auto found = trainers_.find(wanted);
  if (found == trainers_.end()) {
    orders.set_dismissed(true);
    return orders;
  }
  const Trainer& trainer = found->second;
  if (!trainer.heard()) return std::nullopt;
  const GenerationRecord& generation = record_.generation();
  orders.set_heartbeat_ms(timeouts_.heartbeat_interval_ms(trainers_.size()));
  orders.set_recorded_step(event_log_.progress().step());
  orders.set_finished(record_.loop_finished());
  orders.set_leads(trainer_id == Leader());
  orders.set_timeline_spans(trainer.timeline_spans);
  orders.set_compare(save_at_ && generation.world_size() > 1);
  orders.set_print_stacks(trainer.hung_at.has_value());
  if (event_log_.progress().has_last_log())
    *orders.mutable_recorded_log() = event_log_.progress().last_log();
  if (const v1::CheckpointRef* saved = ledger_.saved()) *orders.mutable_saved() = *saved;
  if (record_.has_epoch()) orders.set_epoch(record_.epoch());
  orders.set_shuffle_version(record_.ledger().shuffle_version());

  v1::Seat& seat = *orders.mutable_seat();
  seat.set_generation(trainer.record.generation());
  orders.set_halt(trainer.record.member() ? generation.halt() : v1::HALT_NOW);
  if (trainer.record.member()) {
    seat.set_rank(trainer.record.rank());
    seat.set_world_size(generation.world_size());
    *seat.mutable_position() = generation.position();
    if (generation.has_source_rank()) seat.set_source_rank(generation.source_rank());
    seat.set_receives(trainer.record.receives());
    seat.set_check_links(generation.check_links());
    seat.set_connect_timeout_ms(absl::ToInt64Milliseconds(ConnectTimeout(
        absl::Seconds(std::max(record_.spec().workers().hang_timeout(), kDefaultHangTimeout)))));
    orders.set_barriers_passed(record_.barriers_passed());
    // After a `break` on some members, the others must not wait for them in a collective.
    if (record_.loop_finished()) orders.set_halt(v1::HALT_NOW);
  } else if (trainer.holds_state() && sourceless_) {
    orders.clear_epoch();  // Moving on would spoil what may be the last copy of the state.
  }

  if (trainer.status.has_evaluation()) {
    *orders.mutable_evaluation() =
        evaluations_.Orders(trainer_id, trainer.status.evaluation(), IsCurrent(trainer));
  }
  if (trainer_id == record_.restorer() && !record_.has_epoch()) {
    *orders.mutable_restore() = ledger_.RestoreOrder(trainer.record.node());
    for (const auto& [id, other] : trainers_) {
      orders.mutable_restore()->set_runs_elsewhere(
          std::max(orders.restore().runs_elsewhere(), other.status.sees().run()));
    }
    const JobFingerprint facts = OwnFacts();
    orders.mutable_restore()->mutable_facts()->insert(facts.begin(), facts.end());
  }
  if (trainer_id == ledger_.owner() && !record_.loop_finished()) {
    *orders.mutable_checkpoints() = ledger_.Orders(save_at_);
    const JobFingerprint facts = OwnFacts();
    orders.mutable_checkpoints()->mutable_facts()->insert(facts.begin(), facts.end());
  }
  return orders;
}

std::optional<v1::Assignment> Job::AssignmentOf(const Trainer& trainer) const {
  if (record_.has_gang() && !gang_.MayStart(trainer)) return std::nullopt;
  const v1::JobSpec& spec = record_.spec();
  v1::Assignment assignment;
  assignment.set_trainer(trainer.id.str());
  assignment.set_job(record_.id());
  assignment.set_slot(trainer.record.slot());
  assignment.set_rank(trainer.record.rank());
  assignment.set_working_dir(spec.working_dir());
  *assignment.mutable_command() = spec.command();
  auto& environment = *assignment.mutable_environment();
  environment = spec.env();
  environment[kJobVariable] = record_.id();
  environment[kTrainerVariable] = trainer.id.str();
  environment[kCheckpointVariable] = spec.checkpoint().dir();
  assignment.set_has_code(record_.has_code());
  if (record_.has_gang()) gang_.Instruct(trainer, assignment);
  // A leader that is cut off must not write over the files of the one that repeats its ending.
  if (trainer.id.str() == record_.final_leader()) assignment.set_needs_lease(true);
  if (trainer.record.overdue()) assignment.set_stop_signal(SIGKILL);
  if (spec.command().empty()) {
    assignment.add_command(kBuiltinTrainer);
    assignment.add_command("train");
    if (spec_json_.empty())
      CHECK_OK(google::protobuf::util::MessageToJsonString(spec, &spec_json_));
    environment[kSpecVariable] = spec_json_;
  }
  return assignment;
}

std::string Job::WaitingFor(absl::Time now) const {
  if (finished()) return "";
  if (record_.paused() && trainers_.empty()) return "'lockstep resume'";
  std::string text = record_.has_gang() ? gang_.WaitingFor(now) : waiting_for_;
  if (Seeking()) {
    const v1::CheckpointRef& expected = ledger_.expected();
    text = absl::StrCat("node ", expected.node(), ", which has the checkpoint of step ",
                        expected.position().step());
    if (!keeper_ready_) return text;
  }
  return obstacle_.text.empty()
             ? text
             : absl::StrCat(text.empty() ? "free slots" : text, "; ", obstacle_.text);
}

v1::JobStatus Job::Describe(absl::Time now, bool brief) const {
  v1::JobStatus status;
  status.set_id(record_.id());
  status.set_name(record_.spec().name());
  status.set_submit_time(record_.submit_time());
  if (finished()) {
    status.set_state(record_.outcome().state());
  } else if (record_.paused() && !record_.ending()) {
    status.set_state(trainers_.empty() ? v1::JOB_STATE_PAUSED : v1::JOB_STATE_RUNNING);
  } else {
    const bool running = record_.ending() || (record_.has_gang() && !trainers_.empty()) ||
                         (record_.generation().number() > 0 && !starved_);
    status.set_state(running ? v1::JOB_STATE_RUNNING : v1::JOB_STATE_WAITING);
  }
  const GangRecord& gang = record_.gang();
  status.set_waiting_for(WaitingFor(now));
  status.set_priority(record_.spec().priority());
  status.set_wanted_slots(Wanted());
  if (const std::optional<BatchSizes> sizes = Sizes();
      sizes && !finished() && sizes->UsefulTrainers(slots_in_reach_) < slots_in_reach_) {
    status.set_idle_slots(absl::StrCat(
        "micro_batch ", sizes->global_batch / sizes->micro_batches,
        " is kept whole, so a step is as short on ", sizes->UsefulTrainers(slots_in_reach_), " of ",
        slots_in_reach_, " slots; lower it, or set recut unless the job is reproducible"));
  }
  status.set_checkpoint_dir(record_.spec().checkpoint().dir());
  if (!ledger_.error().empty()) status.set_checkpoint_error(ledger_.error());
  if (event_log_.progress().step_seconds() > 0)
    status.set_step_seconds(event_log_.progress().step_seconds());
  status.set_generation(gang.confirmed() ? gang.number() : record_.generation().number());
  status.set_step(event_log_.progress().step());
  status.set_total_steps(record_.definition().total_steps());
  status.set_epoch(record_.epoch());
  if (event_log_.progress().has_loss()) status.set_loss(event_log_.progress().loss());
  if (const v1::CheckpointRef* newest = ledger_.newest()) {
    status.set_checkpoint(ledger_.PathOf(*newest));
    if (!newest->node().empty()) status.set_checkpoint_node(newest->node());
  }
  const bool paused =
      !finished() && !record_.ending() && (starved_ || record_.generation().halt() == v1::HALT_NOW);
  if (const auto goodput = event_log_.Goodput(paused, now)) status.set_goodput(*goodput);
  if (record_.outcome().has_error()) status.set_error(record_.outcome().error());
  if (record_.has_last_failure()) *status.mutable_last_failure() = record_.last_failure();

  for (const auto& [id, trainer] : trainers_) {
    const bool ranked = trainer.record.member() || trainer.in_gang();
    if (ranked) status.set_world_size(status.world_size() + 1);
    if (brief) continue;
    v1::TrainerSummary& summary = *status.add_trainers();
    if (ranked) summary.set_rank(trainer.record.rank());
    summary.set_node(trainer.record.node());
    summary.set_slot(trainer.record.slot());
    summary.set_pid(trainer.record.pid());
    summary.set_activity(Activity(trainer));
    if (const v1::Pulse& pulse = trainer.vitals.pulse(); trainer.record.member()) {
      summary.set_micro_batches(pulse.micro_batches());
      if (pulse.speed() > 0) summary.set_speed(pulse.speed());
      if (pulse.speed() > 0 && pulse.speed() < kSlow) {
        absl::StrAppendFormat(summary.mutable_activity(), " (slow: %.0f%% of the others' speed)",
                              100 * pulse.speed());
      }
    }
    if (const absl::Duration standstill = trainer.vitals.standstill();
        standstill > timeouts_.heartbeat && trainer.record.member() && !trainer.lost()) {
      absl::StrAppend(summary.mutable_activity(), " (", absl::ToInt64Seconds(standstill), " s in ",
                      trainer.vitals.activity(), ")");
    }
  }
  std::stable_sort(
      status.mutable_trainers()->pointer_begin(), status.mutable_trainers()->pointer_end(),
      [](const v1::TrainerSummary* a, const v1::TrainerSummary* b) {
        return std::pair(!a->has_rank(), a->rank()) < std::pair(!b->has_rank(), b->rank());
      });
  return status;
}

absl::Status Job::AskForTimelines() {
  const std::vector<Trainer*> members = Members();
  if (members.empty()) {
    const char* reason = "has no trainers at work";
    if (record_.gang().confirmed())
      reason = "is a script for torchrun, whose steps Lockstep cannot see";
    if (finished()) reason = "has ended; profile a job while it trains";
    return absl::FailedPreconditionError(absl::StrCat("job ", record_.id(), " ", reason));
  }
  for (Trainer* member : members) {
    member->timeline_spans = std::max<int>(kSpansPerMember, kProfileSpans / members.size());
    member->timeline.reset();
  }
  orders_changed_ = true;
  return absl::OkStatus();
}

bool Job::AwaitsTimelines() const {
  return AnyLive([](const Trainer& trainer) { return trainer.timeline_spans > 0; });
}

v1::ProfileJobResponse Job::Profile() const {
  v1::ProfileJobResponse profile;
  for (const auto& [id, trainer] : trainers_) {
    if (!trainer.record.member()) continue;
    v1::MemberTimeline& member = *profile.add_members();
    member.set_rank(trainer.record.rank());
    member.set_node(trainer.record.node());
    if (trainer.timeline) *member.mutable_timeline() = *trainer.timeline;
  }
  std::sort(profile.mutable_members()->begin(), profile.mutable_members()->end(),
            [](const auto& a, const auto& b) { return a.rank() < b.rank(); });
  return profile;
}

}  // namespace lockstep::coordinator
