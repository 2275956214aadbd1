#include "coordinator/core/job/in_place/membership.h"

#include <algorithm>

#include <absl/log/check.h>

namespace lockstep::coordinator {

Membership::Membership(JobRecord& stored, const Lifecycle& lifecycle, Roster& roster,
                       EventLog& event_log, CheckpointLedger& ledger, Evaluations& evaluations)
    : lifecycle_(lifecycle),
      roster_(roster),
      event_log_(event_log),
      ledger_(ledger),
      evaluations_(evaluations),
      generation_(*stored.mutable_generation()),
      restorer_(stored.restorer()),
      barriers_passed_(stored.barriers_passed()) {
  if (stored.has_epoch()) epoch_ = stored.epoch();
  // A new job is in the empty generation 0, which is over from the start.
  if (generation_.number() == 0) Halt(v1::HALT_NOW);
}

void Membership::Save(JobRecord& record) const {
  record.set_restorer(restorer_.str());
  record.clear_epoch();
  if (epoch_) record.set_epoch(*epoch_);
  record.set_barriers_passed(barriers_passed_);
}

void Membership::Halt(v1::Halt urgency, const std::string& reason) {
  generation_.set_halt(std::max(generation_.halt(), urgency));
  AddHaltReason(generation_, reason);
}

void Membership::HaltDeadlock() {
  generation_.set_stuck(true);
  Halt(v1::HALT_NOW);
}

void Membership::Begin(const GenerationPlan& plan, int64_t total_steps, absl::Time now) {
  CHECK(halting());
  CHECK_EQ(plan.generation.number(), generation_.number() + 1) << "a generation is never reused";
  CHECK_EQ(plan.generation.world_size(), std::ssize(plan.members));
  for (Trainer* member : roster_.Members()) {
    CHECK(member->halted()) << member->id << " could still complete a step of the old generation";
    member->record.set_member(false);
  }
  generation_ = plan.generation;
  v1::GenerationEvent& event = *event_log_.Add(now).mutable_generation();
  event.set_generation(generation_.number());
  event.set_reason(plan.reason);
  event.set_step(generation_.position().step());
  event.set_total_steps(total_steps);
  for (int rank = 0; const GenerationPlan::Member& member : plan.members) {
    Trainer& trainer = roster_.at(member.id);
    CHECK(trainer.halted() && !trainer.record.member()) << member.id << " cannot take a rank";
    CHECK(member.receives || trainer.HoldsStateOf(roster_.at(plan.source)))
        << member.id << " would begin with another state than its peers";
    trainer.record.set_generation(generation_.number());
    trainer.record.set_rank(rank++);
    trainer.record.set_receives(member.receives);
    trainer.record.set_member(true);
    *event.add_members() = trainer.AsMember();
  }
  CHECK(roster_.at(plan.owner).record.member());
  ledger_.SetOwner(plan.owner);
  barriers_passed_ = generation_.position().epoch();
  restorer_ = {};
}

void Membership::Exclude(Trainer& trainer, const std::string& reason) {
  evaluations_.Release(trainer.id);
  roster_.NoteNewOrders();
  if (ledger_.IsOwner(trainer)) ledger_.SetOwner({});
  if (trainer.id == restorer_) {
    restorer_ = {};
    // The next restorer may come to another state at the same position.
    trainer.record.set_trusted_from(generation_.number() + 1);
    epoch_.reset();
  }
  if (!trainer.record.member()) return;
  trainer.record.set_member(false);
  if (!lifecycle_.after_loop()) Halt(v1::HALT_NOW, reason);
}

void Membership::Remove(Trainer& trainer, const std::string& reason) {
  Exclude(trainer, reason);
  roster_.Erase(trainer);
}

bool Membership::HoldersLeft() const {
  return std::ranges::any_of(roster_.trainers(), [](const auto& entry) {
    return entry.second.record.member() && (entry.second.holds_state() || !entry.second.heard());
  });
}

void Membership::CatchUpWith(const Trainer& holder, absl::Time now) {
  if (!epoch_ || holder.position().epoch() <= *epoch_) return;
  AnnounceEpoch(holder, *epoch_, now);
  epoch_ = holder.position().epoch();
}

void Membership::AnnounceEpoch(const Trainer& holder, int64_t epoch, absl::Time now) {
  if (!event_log_.CloseEpoch(epoch)) return;
  v1::EpochEvent& event = *event_log_.Add(now).mutable_epoch();
  event.set_epoch(epoch);
  event.set_samples(holder.status.epoch_samples());
  if (const v1::Scores* scores = evaluations_.ScoresAfter(epoch)) *event.mutable_eval() = *scores;
}

void Membership::ContinueFrom(const v1::Position& position, int64_t epoch, absl::Time now) {
  epoch_ = epoch;
  event_log_.ContinueFrom(position, now);
  ledger_.ContinueFrom(position.step());
  evaluations_.ContinueFrom(position.step());
}

void Membership::OpenBarrierIfReached(Holdup& holdup) {
  const std::vector<Trainer*> members = roster_.Members();
  std::vector<Trainer*> absent = members;
  std::erase_if(absent, [&](const Trainer* member) {
    const v1::TrainerStatus& status = member->status;
    return status.phase() == v1::PHASE_AT_BARRIER && status.epoch() >= barriers_passed_ &&
           status.holding().generation() == generation_.number();
  });
  if (absent.size() == members.size()) return;
  if (absent.empty()) {
    barriers_passed_ = members[0]->status.epoch() + 1;
  } else {
    holdup.waiting_for =
        NameOfSeveral(absent[0]->Name(), absent.size()) + " to reach the epoch's barrier";
  }
}

v1::Halt Membership::HaltOrderFor(const Trainer& trainer) const {
  // After a `break` on some members, the others must not wait for them in a collective.
  const bool takes_part = trainer.record.member() && !lifecycle_.after_loop();
  return takes_part ? generation_.halt() : v1::HALT_NOW;
}

void Membership::CompleteOrders(const Trainer& trainer, v1::TrainerOrders& orders) const {
  if (epoch_) orders.set_epoch(*epoch_);
  orders.set_halt(HaltOrderFor(trainer));
  v1::Seat& assignment = *orders.mutable_seat();
  assignment.set_generation(trainer.record.generation());
  if (!trainer.record.member()) return;
  assignment.set_rank(trainer.record.rank());
  assignment.set_world_size(generation_.world_size());
  *assignment.mutable_position() = generation_.position();
  if (generation_.has_source_rank()) assignment.set_source_rank(generation_.source_rank());
  assignment.set_receives(trainer.record.receives());
  assignment.set_check_links(generation_.check_links());
  orders.set_barriers_passed(barriers_passed_);
}

}  // namespace lockstep::coordinator
