// A job's generations and barriers.
//
// A generation ends with a halt. Once every member has halted or is gone, the furthest state is
// known for certain, and the next generation starts from it. If nobody holds a state, one trainer
// restores it from a checkpoint, or offers the initial one, and is then the furthest holder.
//
// A generation's members all have one exchange version. During a rolling upgrade the job trains on
// the version that most of its trainers have, and passes to another through a checkpoint.

#include <algorithm>

#include <absl/algorithm/container.h>
#include <absl/strings/str_join.h>

#include "coordinator/core/job/drift.h"
#include "coordinator/core/job/job.h"
#include "coordinator/core/job/seating.h"

namespace lockstep::coordinator {
namespace {

// Groups that may fail in a row, with every member alive, before one member is blamed.
constexpr int kGroupAttempts = 2;
constexpr int kReasonsShown = 8;

bool IsHalted(const Trainer& trainer) { return trainer.halted(); }

std::string Names(const std::vector<Trainer*>& trainers) {
  return trainers.size() == 1
             ? trainers[0]->Name()
             : absl::StrCat(trainers[0]->Name(), " and ", trainers.size() - 1, " more");
}

}  // namespace

void Job::Halt(v1::Halt urgency, const std::string& reason) {
  GenerationRecord& generation = *record_.mutable_generation();
  generation.set_halt(std::max(generation.halt(), urgency));
  if (!reason.empty() && generation.reasons_size() < kReasonsShown &&
      !absl::c_linear_search(generation.reasons(), reason)) {
    generation.add_reasons(reason);
  }
}

void Job::ChooseExchangeVersion(absl::Time now) {
  const std::vector<Trainer*> staying =
      Live([](const Trainer& trainer) { return !trainer.leaving; });
  if (!lacking_.empty()) version_chooser_.FollowNode(ledger_.expected().node());
  record_.set_exchange_version(version_chooser_.Choose(staying, record_, now));
  for (const Trainer* trainer : staying) {
    if (IsCompatible(*trainer, record_) || trainer->record.member()) continue;
    WarnOnce(absl::StrCat("node ", trainer->record.node(), " has a Lockstep of exchange version ",
                          trainer->record.exchange_version(), ", but the job trains with version ",
                          record_.exchange_version(),
                          "; its trainers wait until most have that version"),
             now);
  }
}

void Job::WatchGeneration() {
  const std::vector<Trainer*> members = Members();
  for (const Trainer* member : members) {
    // Only a failure makes a member halt unasked, or fail to reach the boundary that was asked for.
    if (member->halted() && (record_.generation().halt() == v1::HALT_UNSPECIFIED ||
                             !member->status.group_error().empty())) {
      Halt(v1::HALT_NOW, "");
    }
    if (!IsCompatible(*member, record_)) {
      Halt(v1::HALT_AT_BOUNDARY,
           absl::StrCat("the job passed to exchange version ", record_.exchange_version()));
    }
  }
  if (record_.stopping()) Halt(v1::HALT_AT_BOUNDARY, "");
  const bool joiner_ready = AnyLive([&](const Trainer& trainer) {
    return !trainer.record.member() && !trainer.leaving && trainer.halted() &&
           IsCompatible(trainer, record_) && trainer.status.epoch() == record_.epoch();
  });
  if (joiner_ready && std::ssize(members) < SeatsToFill()) Halt(v1::HALT_AT_BOUNDARY, "");
  if (record_.generation().halt() == v1::HALT_UNSPECIFIED) PassBarrier(members);
}

void Job::PassBarrier(const std::vector<Trainer*>& members) {
  std::vector<Trainer*> absent;
  for (Trainer* member : members) {
    const v1::TrainerStatus& status = member->status;
    if (status.phase() != v1::PHASE_AT_BARRIER || status.epoch() < record_.barriers_passed() ||
        status.holding().generation() != record_.generation().number()) {
      absent.push_back(member);
    }
  }
  if (absent.size() == members.size()) return;
  if (!absent.empty()) {
    waiting_for_ = absl::StrCat(Names(absent), " to reach the epoch's barrier");
    return;
  }
  record_.set_barriers_passed(members[0]->status.epoch() + 1);
}

// The gradients of a trainer that has drifted have reached every other, so no peer can repair it.
void Job::WatchDrift(absl::Time now) {
  if (record_.loop_finished()) return;
  const std::optional<Drift> drift = FindDrift(Members());
  if (!drift) return;
  const GenerationRecord& generation = record_.generation();
  if (generation.has_newcomer() && drift->step <= generation.position().step() + 1) {
    // Going back would only lose on every trainer what the newcomer lacks.
    return Fail(drift->description +
                    ", right after a trainer had joined; register all that an update depends on, "
                    "such as a scheduler, and keep the leader's own figures out of the state",
                now);
  }
  if (record_.has_drifted_at() && ledger_.saved_step() <= record_.drifted_at()) {
    return Fail(drift->description +
                    ", for the second time; every trainer must make the same changes to the state, "
                    "so keep clocks, unseeded generators and is_leader out of them",
                now);
  }
  record_.set_drifted_at(drift->step);
  event_log_.Warn(drift->description + "; the job goes back to where they last agreed", now);
  for (auto next = trainers_.begin(); next != trainers_.end();) {
    Trainer& trainer = (next++)->second;
    if (trainer.record.generation() > 0) Remove(trainer, "the trainers' states differed");
  }
  record_.set_ending(false);
}

void Job::Regroup(absl::Time now) {
  const std::vector<Trainer*> busy =
      Live([](const Trainer& trainer) { return trainer.record.member() && !trainer.halted(); });
  if (!busy.empty()) {
    waiting_for_ = absl::StrCat(Names(busy), " to halt");
    return;
  }
  Trainer* source = ChooseSource(now);
  if (source == nullptr) return;
  const v1::Position position = source->status.holding().position();
  if (source->status.epoch() > position.epoch()) {
    return RemoveFailed(*source,
                        source->Name() + " holds a state of an earlier epoch than it is in", now);
  }
  EnterEpoch(*source, now);
  record_.set_epoch(position.epoch());  // An earlier one, if only a trainer that returned is left.
  ContinueFrom(position, now);
  if (record_.stopping()) {
    if (Secure(*source)) Finish(v1::JOB_STATE_CANCELLED, "", now);
    return;
  }
  if (!IsCompatible(*source, record_)) {
    // With these holders gone, a trainer of the job's version restores the checkpoint.
    if (!Secure(*source)) return;
    for (Trainer* holder : Live([&](const Trainer& trainer) {
           return trainer.holds_state() && !IsCompatible(trainer, record_);
         })) {
      Remove(*holder, "");
    }
    return;
  }
  if (ResolveGroupFailure(now)) return;

  const int incompatible = std::ssize(Live(
      [&](const Trainer& trainer) { return !trainer.leaving && !IsCompatible(trainer, record_); }));
  const std::vector<Trainer*> chosen = ChooseMembers(*source);
  const int needed = record_.spec().workers().min();
  if (std::ssize(chosen) < needed) {
    starved_ = true;
    // Whoever is left may be next, so the state goes to disk before a leaver is let go.
    if (!Secure(*source)) return;
    for (Trainer* leaver : Live([](const Trainer& trainer) { return trainer.leaving; })) {
      Remove(*leaver, "");
    }
    waiting_for_ =
        absl::StrCat("trainers: ", Live(IsHalted).size(), " ready, and workers.min is ", needed);
    if (incompatible > 0) {
      absl::StrAppend(&waiting_for_, ", but ", incompatible, " run another version of Lockstep");
    }
    return;
  }
  const auto missing = std::min(Headcount() - incompatible, SeatsToFill()) - std::ssize(chosen);
  // Starting with the first trainer to be ready would only be followed by a regroup for each other.
  if (!record_.restorer().empty() && now < last_call_ends_ && missing > 0) {
    waiting_for_ = absl::StrCat(missing, " more trainers to start");
    return;
  }
  BeginGeneration(chosen, *source, now);
}

// The halted trainer that the job goes on from. Null while it waits for a better one or a restore.
Trainer* Job::ChooseSource(absl::Time now) {
  Trainer* source = Furthest(Live(IsHalted));
  if (source != nullptr && IsCurrent(*source)) return source;
  // What is left is at best the state of a trainer that was dropped earlier and has come back.
  starved_ = sourceless_ = true;
  if (AwaitHolder(now)) return nullptr;
  if (source != nullptr && source->status.holding().position().step() >= ledger_.saved_step()) {
    starved_ = sourceless_ = false;
    return source;
  }
  Restore(now);
  return nullptr;
}

// Returns whether a trainer that is silent or busy may yet offer a state.
bool Job::AwaitHolder(absl::Time now) {
  for (const auto& [id, trainer] : trainers_) {
    const bool may_hold = trainer.record.generation() > 0 &&
                          (!trainer.heard() || trainer.holds_state() ||
                           (trainer.lost() && trainer.status.phase() == v1::PHASE_JOINING));
    if (!may_hold || (trainer.halted() && !trainer.lost())) continue;
    if (now < trainer.lost_at.value_or(now) + timeouts_.holder_grace) {
      waiting_for_ = absl::StrCat(trainer.Name(), " to come back with the state");
      return true;
    }
  }
  return false;
}

std::vector<Trainer*> Job::ChooseMembers(Trainer& source) {
  const int64_t epoch = source.status.holding().position().epoch();
  std::vector<Trainer*> chosen;
  for (Trainer* trainer : Live(IsHalted)) {
    if (trainer->status.epoch() > epoch) {
      Remove(*trainer, "");  // A loop cannot go back to an earlier epoch; a new process can.
    } else if (trainer->status.epoch() == epoch && !trainer->leaving &&
               IsCompatible(*trainer, record_)) {
      chosen.push_back(trainer);
    }
  }
  // The rest are spares.
  std::ranges::stable_sort(chosen, {}, [&](const Trainer* trainer) {
    return std::pair(trainer != &source, !trainer->record.member());
  });
  chosen.resize(std::min<size_t>(chosen.size(), SeatsToFill()));
  std::ranges::sort(chosen, {}, &Trainer::id);
  // A leaver that alone holds the state stays for one more generation, to hand it over.
  if (source.leaving && !chosen.empty()) chosen.push_back(&source);
  return chosen;
}

// Returns whether a member was removed because groups keep failing although all members live.
bool Job::ResolveGroupFailure(absl::Time now) {
  const std::vector<Trainer*> members = Members();
  if (const std::optional<BrokenLink> link = WorstLink(members)) {
    failed_groups_ = 0;
    RemoveUnfit(*link->blamed,
                absl::StrCat(link->blamed->Name(), " and ", link->peer->Name(),
                             " reach the coordinator but not each other, so the first was removed"),
                now);
    return true;
  }
  const auto failed = [](const Trainer* member) { return !member->status.group_error().empty(); };
  const auto witness = std::ranges::find_if(members, failed);
  const bool stuck = record_.generation().stuck();
  if ((witness == members.end() && !stuck) || members.empty() ||
      std::ssize(members) < record_.generation().world_size()) {
    return false;
  }
  const std::string cause = stuck ? "all members were waiting for each other"
                                  : absl::StrCat("the process group failed on ", (*witness)->Name(),
                                                 ": ", (*witness)->status.group_error());
  if (last_failed_group_ != record_.generation().number()) ++failed_groups_;
  last_failed_group_ = record_.generation().number();
  if (failed_groups_ <= kGroupAttempts) {
    Halt(v1::HALT_NOW, cause);
    return false;
  }
  failed_groups_ = 0;
  Trainer& blamed = *MostExpendable(members, members);
  RemoveUnfit(blamed, absl::StrCat(blamed.Name(), " was removed, because ", cause), now);
  return true;
}

void Job::BeginGeneration(const std::vector<Trainer*>& chosen, const Trainer& source,
                          absl::Time now) {
  std::vector<Trainer*> joiners;
  for (Trainer* trainer : chosen) {
    if (!trainer->record.member()) joiners.push_back(trainer);
    if (trainer->record.attempt() == record_.attempt()) failed_starts_ = 0;
  }
  for (Trainer* leaver : Live([](const Trainer& trainer) { return trainer.leaving; })) {
    if (leaver != &source) Remove(*leaver, "");
  }
  for (Trainer* member : Members()) member->record.set_member(false);

  GenerationRecord next;
  next.set_number(record_.generation().number() + 1);
  next.set_world_size(static_cast<int32_t>(chosen.size()));
  next.set_check_links(failed_groups_ > 0 ||
                       std::ranges::any_of(joiners, [&](const Trainer* joiner) {
                         return shunned_.contains(joiner->record.worker());
                       }));
  *next.mutable_position() = source.status.holding().position();
  v1::GenerationEvent& event = *event_log_.Add(now).mutable_generation();
  const std::vector<Trainer*> ranked = InRankOrder(chosen);
  bool transfer = false;
  for (int rank = 0; Trainer* trainer : ranked) {
    if (trainer->record.generation() == 0 && record_.restorer().empty())
      next.set_has_newcomer(true);
    trainer->record.set_receives(!HoldsSameState(*trainer, source));
    trainer->record.set_generation(next.number());
    trainer->record.set_rank(rank);
    trainer->record.set_member(true);
    transfer = transfer || trainer->record.receives();
    v1::Member& member = *event.add_members();
    member.set_rank(rank++);
    member.set_pid(trainer->record.pid());
    member.set_node(trainer->record.node());
  }
  if (transfer) next.set_source_rank(source.record.rank());

  if (!joiners.empty()) {
    Halt(v1::HALT_NOW, next.number() == 1 ? "the job started" : Names(joiners) + " joined");
  }
  event.set_reason(absl::StrJoin(record_.generation().reasons(), "; "));
  event.set_generation(next.number());
  event.set_step(next.position().step());
  event.set_total_steps(record_.definition().total_steps());

  // One that is behind has not run the latest steps, so it could not report what they logged.
  const auto can_lead = [&](const Trainer* trainer) {
    return trainer != nullptr && trainer->record.member() &&
           (!trainer->record.receives() || !record_.restorer().empty());
  };
  if (!can_lead(Find(ledger_.owner()))) {
    const auto successor = std::ranges::find_if(ranked, can_lead);
    ledger_.SetOwner((successor == ranked.end() ? ranked[0] : *successor)->id.str());
  }
  immune_until_ = std::min(immune_until_, now + timeouts_.aging / 10);
  record_.set_barriers_passed(next.position().epoch());
  record_.clear_restorer();
  *record_.mutable_generation() = std::move(next);
}

void Job::EnterEpoch(const Trainer& holder, absl::Time now) {
  const int64_t epoch = holder.status.holding().position().epoch();
  if (!record_.has_epoch() || epoch <= record_.epoch()) return;
  AnnounceEpoch(holder, record_.epoch(), now);
  record_.set_epoch(epoch);
}

void Job::AnnounceEpoch(const Trainer& holder, int64_t epoch, absl::Time now) {
  if (!event_log_.CloseEpoch(epoch)) return;
  v1::EpochEvent& event = *event_log_.Add(now).mutable_epoch();
  event.set_epoch(epoch);
  event.set_samples(holder.status.epoch_samples());
  if (const v1::Scores* scores = evaluations_.ScoresAfter(epoch)) *event.mutable_eval() = *scores;
}

void Job::ContinueFrom(const v1::Position& position, absl::Time now) {
  event_log_.ContinueFrom(position, now);
  ledger_.ContinueFrom(position.step());
  evaluations_.ContinueFrom(position.step());
}

}  // namespace lockstep::coordinator
