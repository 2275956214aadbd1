#include "coordinator/core/job/job.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "common/base/messages.h"
#include "common/base/status.h"
#include "common/job/job_spec.h"
#include "common/job/kernel_facts.h"
#include "common/job/steps.h"
#include "common/net/protocol.h"
#include "coordinator/core/job/drift.h"
#include "coordinator/core/job/seating.h"

namespace lockstep::coordinator {
namespace {

constexpr size_t kWarningsKept = 1000;
constexpr size_t kDefinitionBytes = 4 << 20;

}  // namespace

Job::Job(JobRecord record, ProgressRecord progress, const Timeouts& timeouts, absl::Time now)
    : timeouts_(timeouts),
      id_(record.id()),
      record_(std::move(record)),
      event_log_(record_.id(), std::move(progress)),
      ledger_(record_, event_log_),
      evaluations_(record_, event_log_),
      gang_(record_, trainers_, event_log_) {
  for (const TrainerRecord& trainer : record_.trainers()) {
    trainers_.try_emplace(TrainerId(trainer.id()), trainer, now);
  }
  record_.clear_trainers();
  if (record_.generation().number() == 0) record_.mutable_generation()->set_halt(v1::HALT_NOW);
}

Trainer* Job::Find(const std::string& trainer_id) {
  const auto found = trainers_.find(TrainerId(trainer_id));
  return found == trainers_.end() ? nullptr : &found->second;
}

std::vector<Trainer*> Job::Live(absl::FunctionRef<bool(const Trainer&)> filter) {
  std::vector<Trainer*> live;
  for (auto& [id, trainer] : trainers_) {
    if (!trainer.lost() && filter(trainer)) live.push_back(&trainer);
  }
  return live;
}

bool Job::AnyLive(absl::FunctionRef<bool(const Trainer&)> filter) const {
  return std::ranges::any_of(
      trainers_, [&](const auto& entry) { return !entry.second.lost() && filter(entry.second); });
}

std::vector<Trainer*> Job::Members() {
  return Live([](const Trainer& trainer) { return trainer.record.member(); });
}

bool Job::IsCurrent(const Trainer& trainer) const {
  if (!trainer.holds_state()) return false;
  // One that was dropped still holds the job's state, until a generation begins without it.
  return record_.restorer().empty() ? trainer.record.generation() == record_.generation().number()
                                    : trainer.id.str() == record_.restorer();
}

bool Job::HoldersLeft() const {
  return std::ranges::any_of(trainers_, [](const auto& entry) {
    return entry.second.record.member() && (entry.second.holds_state() || !entry.second.heard());
  });
}

bool Job::StandsStill(const Trainer& trainer) const {
  return trainer.vitals.waiting() && trainer.vitals.standstill() > timeouts_.heartbeat;
}

const std::string& Job::Leader() const {
  if (!record_.final_leader().empty()) return record_.final_leader();
  return ledger_.owner().empty() ? record_.restorer() : ledger_.owner();
}

void Job::OnTrainerRequest(const v1::AttachTrainerRequest& request, absl::Time now) {
  Trainer* trainer = Find(request.trainer());
  if (trainer == nullptr || (record_.has_gang() && !LeaveGang(*trainer, now))) return;
  if (request.has_definition() && !AgreesWithDefinition(*trainer, request.definition(), now)) {
    return;
  }
  trainer->record.set_attached(true);
  if (trainer->lost()) trainer->vitals.Excuse(now);
  const bool undisturbed = trainer->record.member() && record_.generation().halt() != v1::HALT_NOW;
  trainer->vitals.Follow(request.pulse(), undisturbed, now);
  trainer->last_heard = now;
  trainer->disconnected = false;
  trainer->lost_at.reset();

  if (request.status().sequence() > trainer->status.sequence()) {
    // Only its part in an evaluation bears on the others' orders without a change to the record.
    if (trainer->status.has_evaluation() || request.status().has_evaluation())
      orders_changed_ = true;
    const bool saw = trainer->status.has_sees();
    // Copying into the old status would keep the memory of the predictions that it held.
    trainer->status = v1::TrainerStatus(request.status());
    if (const std::string& warning = trainer->status.warning(); !warning.empty()) {
      WarnOnce(absl::StrCat("node ", trainer->record.node(), " ", Clipped(warning, kMessageBytes)),
               now);
    }
    for (const std::string& warning : trainer->status.program_warnings()) {
      WarnOnce(Clipped(warning, kMessageBytes), now);
    }
    if (!saw) WarnOfUnseenCheckpoint(*trainer, now);
    if (trainer->record.member() &&
        trainer->status.holding().generation() == trainer->record.generation()) {
      event_log_.NoteTransfer(trainer->status.transfer_bytes(), trainer->status.transfer_seconds());
    }
  }
  if (request.has_timeline() && std::exchange(trainer->timeline_spans, 0) > 0) {
    trainer->timeline = request.timeline();
    if (!AwaitsTimelines()) orders_changed_ = true;
  }
  Record(*trainer, request);
  // After the steps, the first of which would clear it if it began a generation.
  if (request.has_status() && trainer->record.member() && trainer->halted()) {
    event_log_.NoteAbandoned(trainer->status.abandoned_step());
  }
}

void Job::WarnOnce(std::string message, absl::Time now) {
  if (warned_.size() < kWarningsKept && warned_.insert(message).second)
    event_log_.Warn(std::move(message), now);
}

// The command has a Run, so it recovers in place. Returns false if it is too late for this start.
bool Job::LeaveGang(const Trainer& attaching, absl::Time now) {
  if (record_.spec().recovery() == "restart") {
    Finish(
        v1::JOB_STATE_FAILED,
        attaching.Name() +
            " has a Lockstep Run, which recovers in place; remove 'recovery: restart' from the job",
        now);
    return false;
  }
  if (!gang_.whole()) return false;
  record_.clear_gang();
  if (!record_.spec().workers().sizes().empty() || !record_.spec().restart_args().empty()) {
    event_log_.Warn("the command recovers in place, so workers.sizes and restart_args do not apply",
                    now);
  }
  for (auto& [id, trainer] : trainers_) trainer.record.clear_local_slots();
  // These had reported an exception, and were left to the gang.
  for (const Trainer* failed :
       Live([](const Trainer& trainer) { return !trainer.failure.empty(); })) {
    CountFailure(failed->record.attempt(), failed->DescribeExit({}), now,
                 std::string(failed->traceback));
    if (finished()) return false;
  }
  return true;
}

// Records the request's steps and logs, each log after the step that it follows.
void Job::Record(const Trainer& trainer, const v1::AttachTrainerRequest& request) {
  auto log = trainer.id.str() == Leader() ? request.logs().begin() : request.logs().end();
  const auto record_logs_before = [&](int64_t step) {
    for (; log != request.logs().end() && log->key().step() < step; ++log)
      event_log_.RecordLog(*log);
  };
  // A restore gives up the steps of the generation before it, though no new one has begun yet.
  if (trainer.record.generation() == record_.generation().number() && record_.restorer().empty()) {
    for (const v1::Event& event : request.steps()) {
      const auto [generation, step] = GenerationAndStep(event);
      if (generation != record_.generation().number()) continue;
      record_logs_before(step);
      event_log_.RecordStep(event);
      failed_groups_ = 0;
    }
  }
  record_logs_before(INT64_MAX);
}

bool Job::AgreesWithDefinition(Trainer& trainer, const v1::Definition& definition, absl::Time now) {
  if (!record_.has_definition()) {
    if (definition.ByteSizeLong() > kDefinitionBytes) {
      Fail(absl::StrCat("the names and shapes of the job's tensors take over ",
                        kDefinitionBytes >> 20U, " MiB"),
           now);
      return false;
    }
    *record_.mutable_definition() = definition;
    record_.set_exchange_version(definition.exchange_version());
    // For the built-in trainer, `submit` has said so.
    if (const std::optional<BatchSizes> sizes = Sizes();
        sizes && !record_.spec().command().empty() && !record_.spec().workers().take_all()) {
      if (const auto advice = sizes->Advise(Headcount())) event_log_.Warn(*advice, now);
    }
  }
  const auto facts_of = [](const v1::Definition& of) {
    JobFingerprint facts(of.facts().begin(), of.facts().end());
    facts["the last step"] = absl::StrCat(of.total_steps());
    facts["recut"] = of.recut() ? "true" : "false";
    return facts;
  };
  JobFingerprint offered = facts_of(definition);
  JobFingerprint known = facts_of(record_.definition());
  const int version = definition.exchange_version();
  if (version != record_.definition().exchange_version()) {
    // Releases differ in which settings of the kernels they pin, and in when they recut.
    std::erase_if(offered, [&](const auto& fact) { return IsUnrecorded(fact.first, known); });
    std::erase_if(known, [&](const auto& fact) { return IsUnrecorded(fact.first, offered); });
    offered["recut"] = known["recut"];
  }
  const std::string differences = DescribeDifferences(offered, known);
  if (differences.empty()) {
    trainer.record.set_exchange_version(version);
    if (version > record_.definition().exchange_version() &&
        definition.ByteSizeLong() <= kDefinitionBytes) {
      *record_.mutable_definition() = definition;
    }
    return true;
  }
  const std::string cause = absl::StrCat(trainer.Name(), " differs from the job: ", differences);
  // A split that is drawn at random would differ on every node, so no other is worth waiting for.
  if (record_.generation().number() == 0 && differences.starts_with(kDataFactPrefix)) {
    Fail(cause, now);
  } else {
    RemoveUnfit(trainer, cause, now);
  }
  return false;
}

void Job::OnTrainerDisconnect(const TrainerId& trainer_id) {
  if (Trainer* trainer = Find(trainer_id.str())) trainer->disconnected = true;
}

void Job::Cancel(bool at_once, absl::Time now, int signal) {
  if (finished()) return;
  record_.set_stopping(true);
  if (record_.has_gang())
    gang_.Stop(signal == SIGHUP || signal == SIGINT || signal == SIGQUIT ? signal : SIGTERM);
  if (at_once) Finish(v1::JOB_STATE_CANCELLED, "", now);
}

absl::Status Job::Scale(std::optional<int> min, std::optional<int> max) {
  RETURN_IF_ERROR(CheckUnfinished());
  v1::JobSpec spec = record_.spec();
  v1::WorkersSpec& workers = *spec.mutable_workers();
  workers.set_min(min.value_or(std::clamp(max.value_or(workers.min()), 1, workers.min())));
  workers.set_max(max.value_or(std::max(workers.max(), workers.min())));
  if (const auto fault = CompleteJobSpec(spec)) return BadInput(fault->message);
  *record_.mutable_spec() = std::move(spec);
  spec_json_.clear();
  return absl::OkStatus();
}

void Job::ExcuseSilence(absl::Time now) {
  for (auto& [id, trainer] : trainers_) {
    trainer.last_heard = now;
    trainer.vitals.Excuse(now);
    if (trainer.lost()) trainer.lost_at = now;
  }
}

void Job::Advance(const Nodes& nodes, absl::Time now) {
  if (record_.has_gang()) {
    if (finished()) return;
    if (const auto end = gang_.Advance(nodes, now))
      Finish(end->state, end->error, now, end->traceback);
    return;
  }
  const std::pair before(save_at_.has_value(), sourceless_);
  waiting_for_.clear();
  starved_ = sourceless_ = false;
  save_at_.reset();
  if (!finished()) WatchDrift(now);
  if (!finished()) DropSilent(nodes, now);
  if (!finished()) DropGivenUp(now);
  if (!finished()) DropHung(now);
  if (finished()) return;
  if (trainers_.empty()) evaluations_.DropPredictions();
  ChooseLeavers(nodes);
  ChooseExchangeVersion(now);
  CountSlotsInReach(nodes, now);
  keeper_ready_ = !lacking_.empty() && std::ranges::any_of(nodes, [&](const auto& entry) {
    return entry.second.name == ledger_.expected().node() && entry.second.ready();
  });

  for (Trainer* trainer : Live([](const Trainer&) { return true; })) {
    const bool current = IsCurrent(*trainer);
    if (current && trainer->record.generation() > 0) EnterEpoch(*trainer, now);
    if (current && trainer->status.has_evaluation()) {
      evaluations_.Follow(trainer->id.str(), trainer->status.evaluation(), now);
    } else {
      // An exception may have cut its share short, or a generation may have begun without it.
      evaluations_.Release(trainer->id.str());
    }
  }
  FollowOwner(now);
  ReplaceFailingOwner();

  if (!AwaitRestorer(now) && !AdvanceEnd(now)) {
    WatchGeneration();
    if (record_.generation().halt() != v1::HALT_UNSPECIFIED && !AwaitSilent(nodes) &&
        !SeekNewerCheckpoint(now))
      Regroup(now);
    WatchSave();
  }
  // A new owner gets its lease at once, instead of at the next tick.
  FollowOwner(now);
  if (before != std::pair(save_at_.has_value(), sourceless_)) orders_changed_ = true;
}

// The ledger learns of a written checkpoint only once the members have compared its state.
void Job::FollowOwner(absl::Time now) {
  const Trainer* owner = Find(ledger_.owner());
  if (owner == nullptr) return;
  v1::CheckpointStatus done = owner->status.checkpoints();
  if (done.written().lease() == record_.ledger().lease() && done.write_error().empty() &&
      !IsCompared(done.written().position(), *owner, Members(),
                  [this](const Trainer& member) { return StandsStill(member); })) {
    done.clear_written();
  }
  ledger_.Follow(done, owner->record.node(), now);
}

// The owner makes a save that the program asks for by itself, provided that it made that call too.
void Job::WatchSave() {
  const std::vector<Trainer*> waiting = Live([](const Trainer& trainer) {
    return trainer.record.member() && trainer.status.awaits_save();
  });
  if (waiting.empty()) return;
  const Trainer* owner = Find(ledger_.owner());
  if (owner == nullptr || (!owner->status.awaits_save() && StandsStill(*owner))) {
    ledger_.SetOwner(waiting[0]->id.str());
  }
  AwaitCheckpoint(waiting[0]->status.holding().position());
}

void Job::AwaitCheckpoint(const v1::Position& position) {
  waiting_for_ = absl::StrCat("the checkpoint of step ", position.step());
  if (!ledger_.error().empty()) absl::StrAppend(&waiting_for_, ": ", ledger_.error());
}

// Returns whether the job is at its end, where membership no longer matters.
bool Job::AdvanceEnd(absl::Time now) {
  // A trainer that asks for a seat has found the final checkpoint damaged, so there are steps to
  // do.
  if (record_.repeats_ending() && AnyLive([](const Trainer& trainer) { return trainer.halted(); }))
    record_.clear_repeats_ending();
  if (!record_.loop_finished()) {
    const std::vector<Trainer*> arrived = Live([&](const Trainer& trainer) {
      return trainer.status.phase() == v1::PHASE_AT_END && trainer.holds_state();
    });
    // One that was dropped on its way there is of use only if no member is left to get there.
    const bool holders_left = HoldersLeft();
    const auto holder = std::ranges::find_if(
        arrived, [&](const Trainer* trainer) { return IsCurrent(*trainer) || !holders_left; });
    if (holder == arrived.end()) {
      if (!AnyLive(
              [](const Trainer& trainer) { return trainer.record.member() && !trainer.heard(); })) {
        record_.set_ending(false);
      }
      return record_.ending();
    }
    record_.set_ending(true);
    const v1::TrainerStatus& status = (*holder)->status;
    if (status.has_epoch()) AnnounceEpoch(**holder, status.epoch(), now);
    if (!Secure(**holder)) return true;
    event_log_.ContinueFrom(status.holding().position(), now);
    BeginEnding(**holder);
  }

  // Those that are still needed run the user's code after the loop, and then exit.
  for (Trainer* trainer : Live([](const Trainer& candidate) { return candidate.heard(); })) {
    const bool arrived = trainer->status.phase() == v1::PHASE_AT_END;
    if (!arrived && (!trainer->record.member() || trainer->halted())) Remove(*trainer, "");
  }
  return WatchEnding(now);
}

bool Job::Secure(const Trainer& holder) {
  const v1::Position& position = holder.status.holding().position();
  if (ledger_.Settled(position)) return true;
  const Trainer* owner = Find(ledger_.owner());
  // At the end the owner is waited for, so that the job keeps its leader. But one that stands still
  // short of the end, as after a `break` on others only, would never come to hold the final state.
  const auto will_do = [&] {
    if (holder.status.phase() != v1::PHASE_AT_END || owner->status.phase() == v1::PHASE_AT_END) {
      return HoldsSameState(*owner, holder);
    }
    return IsCurrent(*owner) && !owner->halted() && !StandsStill(*owner);
  };
  if (owner == nullptr || owner->lost() || !will_do()) {
    ledger_.SetOwner(holder.id.str());
  }
  save_at_ = position;
  AwaitCheckpoint(position);
  return false;
}

void Job::Finish(v1::JobState state, const std::string& error, absl::Time now,
                 const std::string& traceback) {
  v1::FinishedEvent& outcome = *record_.mutable_outcome();
  record_.set_finish_time(UnixSeconds(now));
  outcome.set_state(state);
  outcome.set_step(event_log_.progress().step());
  if (!error.empty()) outcome.set_error(error);
  if (!traceback.empty()) {
    outcome.set_traceback(traceback);
    v1::Failure& failure = *record_.mutable_last_failure();
    failure.set_cause(error);
    failure.set_traceback(traceback);
    failure.set_time(UnixSeconds(now));
  }
  if (const v1::CheckpointRef* checkpoint = ledger_.newest()) {
    outcome.set_weights_hash(checkpoint->weights_hash());
    outcome.set_checkpoint(ledger_.PathOf(*checkpoint));
  }
  *event_log_.Add(now).mutable_finished() = outcome;
  trainers_.clear();
  record_.clear_evaluations();
  evaluations_.DropPredictions();
  warned_.clear();
  if (record_.has_definition()) record_.mutable_definition()->clear_facts();
  waiting_for_.clear();
}

std::optional<JobChanges> Job::TakeChanges() {
  // This runs in every round, so it borrows the trainers' records instead of copying them.
  auto& borrowed = *record_.mutable_trainers();
  for (auto& [id, trainer] : trainers_) borrowed.UnsafeArenaAddAllocated(&trainer.record);
  std::optional<JobRecord> changed;
  if (std::string bytes = SortedBytes(record_); bytes != stored_record_) {
    stored_record_ = std::move(bytes);
    changed = record_;
    orders_changed_ = true;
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
