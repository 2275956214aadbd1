#include "coordinator/core/job/in_place/generation_plan.h"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include <absl/algorithm/container.h>
#include <absl/functional/function_ref.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "coordinator/core/job/in_place/exchange_version.h"

namespace lockstep::coordinator {
namespace {

using Action = GenerationPlan::Action;
using TrainerList = std::vector<const Trainer*>;

// This many groups may fail in a row, with every member alive, before one member is blamed.
constexpr int kGroupAttempts = 2;
constexpr int kReasonsShown = 8;

TrainerList Where(TrainerList trainers, absl::FunctionRef<bool(const Trainer&)> wanted) {
  std::erase_if(trainers, [&](const Trainer* trainer) { return !wanted(*trainer); });
  return trainers;
}

std::vector<TrainerId> IdsOf(const TrainerList& trainers) {
  std::vector<TrainerId> ids;
  ids.reserve(trainers.size());
  for (const Trainer* trainer : trainers) ids.push_back(trainer->id);
  return ids;
}

bool IsMember(const Trainer& trainer) { return trainer.record.member(); }

// Returns the trainer with the newest state, or null if none has a state. Among equals it is the
// oldest that is not leaving.
const Trainer* Furthest(const TrainerList& trainers) {
  const auto best = std::ranges::max_element(trainers, {}, [](const Trainer* trainer) {
    return std::tuple(trainer->holds_state(), trainer->state_version(), !trainer->leaving);
  });
  return best != trainers.end() && (*best)->holds_state() ? *best : nullptr;
}

// Returns the candidate that `members` can best do without: the youngest, unless it is the source.
const Trainer* MostExpendable(const TrainerList& candidates, const TrainerList& members) {
  const Trainer* source = Furthest(members);
  return *std::ranges::max_element(candidates, {}, [&](const Trainer* trainer) {
    return std::pair(trainer != source, trainer->id);
  });
}

struct BrokenLink {
  const Trainer* blamed;
  const Trainer* peer;
};

// Returns a broken link of the member that has the most of them, if any member has found one.
std::optional<BrokenLink> WorstLink(const TrainerList& members) {
  std::map<int, const Trainer*> by_rank;
  for (const Trainer* member : members) by_rank[member->record.rank()] = member;
  std::map<int, std::set<int>> broken;
  size_t most = 0;
  for (const auto& [rank, member] : by_rank) {
    for (const int peer : member->status.unreachable()) {
      if (!by_rank.contains(peer)) continue;  // The peer has died, which explains the link.
      broken[rank].insert(peer);
      broken[peer].insert(rank);
      most = std::max({most, broken[rank].size(), broken[peer].size()});
    }
  }
  TrainerList worst;
  for (const auto& [rank, peers] : broken) {
    if (peers.size() == most) worst.push_back(by_rank.at(rank));
  }
  if (worst.empty()) return std::nullopt;
  const Trainer* blamed = MostExpendable(worst, members);
  const Trainer* peer = by_rank.at(*broken.at(blamed->record.rank()).begin());
  // However many newcomers cannot reach it, a trainer that has the state is not given up for them.
  const Trainer* source = Furthest(members);
  if (source != nullptr && blamed->HoldsStateOf(*source) && !peer->HoldsStateOf(*source))
    std::swap(blamed, peer);
  return BrokenLink{blamed, peer};
}

// Sorts node by node, beginning with the first trainer's, and by slot within a node. Adjacent ranks
// keep most of a ring's traffic inside the nodes.
TrainerList InRankOrder(const TrainerList& trainers) {
  std::map<WorkerId, size_t> node_order;
  std::map<std::tuple<size_t, int, TrainerId>, const Trainer*> places;
  for (const Trainer* trainer : trainers) {
    const size_t node = node_order.try_emplace(trainer->worker, node_order.size()).first->second;
    places[{node, trainer->record.slot(), trainer->id}] = trainer;
  }
  TrainerList ranked;
  ranked.reserve(places.size());
  for (const auto& [place, trainer] : places) ranked.push_back(trainer);
  return ranked;
}

// A Planner makes one plan. Each of its steps either settles the action or leaves it to the next.
class Planner {
 public:
  explicit Planner(const PlanInput& input)
      : input_(input),
        live_(Where(input.trainers, [](const Trainer& trainer) { return !trainer.lost(); })) {
    plan_.group_failures = input.group_failures;
  }

  GenerationPlan Run() && {
    if (!WaitForHalts() && !ChooseSource() && !SaveAndStop() && !BlameForFailedGroup())
      ChooseMembers();
    return std::move(plan_);
  }

 private:
  // Returns true, so that a step can return its result.
  bool Settle(Action action, std::string reason = "") {
    plan_.action = action;
    plan_.reason = std::move(reason);
    return true;
  }

  bool Blame(Action action, const Trainer& trainer, const std::string& complaint) {
    plan_.blamed = trainer.id;
    return Settle(action, trainer.Name() + complaint);
  }

  bool Compatible(const Trainer& trainer) const {
    return IsCompatible(trainer, input_.exchange_version);
  }

  // Returns whether the next generation follows a restore. Removing the restorer gives that up.
  bool FollowsRestore() const {
    return !input_.restorer.empty() &&
           !absl::c_linear_search(plan_.too_far_ahead, input_.restorer) &&
           !absl::c_linear_search(plan_.released, input_.restorer);
  }

  bool WaitForHalts() {
    const TrainerList busy =
        Where(live_, [](const Trainer& trainer) { return IsMember(trainer) && !trainer.halted(); });
    return !busy.empty() &&
           Settle(Action::kWait, NameOfSeveral(busy[0]->Name(), busy.size()) + " to halt");
  }

  // Returns whether the trainer is silent or busy, and may yet offer a state.
  bool MayOfferState(const Trainer& trainer) const {
    const bool may_hold = trainer.record.generation() > 0 &&
                          (!trainer.heard() || trainer.holds_state() ||
                           (trainer.lost() && trainer.status.phase() == v1::PHASE_JOINING));
    return may_hold && (trainer.lost() || !trainer.halted()) &&
           input_.now < trainer.lost_at.value_or(input_.now) + input_.holder_grace;
  }

  bool ChooseSource() {
    source_ = Furthest(Where(live_, [](const Trainer& trainer) { return trainer.halted(); }));
    if (source_ == nullptr || !HoldsCurrentState(*source_, input_.generation, input_.restorer)) {
      // What is left is at best the state of a trainer that was dropped earlier and has come back.
      for (const Trainer* trainer : input_.trainers) {
        if (MayOfferState(*trainer))
          return Settle(Action::kWaitForState, trainer->Name() + " to come back with the state");
      }
      if (source_ == nullptr || source_->position().step() < input_.saved_step)
        return Settle(Action::kRestore);
    }
    if (source_->status.epoch() > source_->position().epoch()) {
      return Blame(Action::kRemoveFailed, *source_,
                   " holds a state of an earlier epoch than it is in");
    }
    plan_.source = source_->id;
    return false;
  }

  bool SaveAndStop() {
    if (input_.cancelling) return Settle(Action::kSaveAndCancel);
    if (Compatible(*source_)) return false;
    plan_.released = IdsOf(Where(live_, [&](const Trainer& trainer) {
      return trainer.holds_state() && !Compatible(trainer);
    }));
    return Settle(Action::kSaveAndChangeVersion);
  }

  // Removes a member if process groups keep failing although all members live.
  bool BlameForFailedGroup() {
    const TrainerList members = Where(live_, IsMember);
    GroupFailures& failures = plan_.group_failures;
    if (const std::optional<BrokenLink> link = WorstLink(members)) {
      failures.count = 0;
      return Blame(Action::kRemoveUnfit, *link->blamed,
                   " and " + link->peer->Name() +
                       " reach the coordinator but not each other, so the first was removed");
    }
    const TrainerList witnesses =
        Where(members, [](const Trainer& member) { return !member.status.group_error().empty(); });
    const GenerationRecord& generation = input_.generation;
    if ((witnesses.empty() && !generation.stuck()) || members.empty() ||
        std::ssize(members) < generation.world_size()) {
      return false;
    }
    const std::string cause =
        generation.stuck() ? "all members were waiting for each other"
                           : absl::StrCat("the process group failed on ", witnesses[0]->Name(),
                                          ": ", witnesses[0]->status.group_error());
    if (std::exchange(failures.last_generation, generation.number()) != generation.number())
      ++failures.count;
    if (failures.count <= kGroupAttempts) {
      plan_.group_error = cause;
      return false;
    }
    failures.count = 0;
    return Blame(Action::kRemoveUnfit, *MostExpendable(members, members),
                 " was removed, because " + cause);
  }

  void ChooseMembers() {
    const int64_t epoch = source_->position().epoch();
    const auto is_ahead = [&](const Trainer& trainer) {
      return trainer.halted() && trainer.status.epoch() > epoch;
    };
    plan_.too_far_ahead = IdsOf(Where(live_, is_ahead));
    const TrainerList left = Where(live_, std::not_fn(is_ahead));
    const TrainerList leavers = Where(left, [](const Trainer& trainer) { return trainer.leaving; });
    const TrainerList ready =
        Where(left, [](const Trainer& trainer) { return trainer.halted() && !trainer.leaving; });
    const int incompatible = std::ssize(Where(
        live_, [&](const Trainer& trainer) { return !trainer.leaving && !Compatible(trainer); }));
    const int headcount = std::ssize(left) - std::ssize(leavers);
    const int ranks = input_.size.RanksToFill(std::ssize(Where(left, IsMember)), headcount);

    TrainerList chosen = Where(ready, [&](const Trainer& trainer) {
      return trainer.status.epoch() == epoch && Compatible(trainer);
    });
    // The source comes first, then the last generation's members. Those left over are spares.
    std::ranges::stable_sort(chosen, {}, [&](const Trainer* trainer) {
      return std::pair(trainer != source_, !IsMember(*trainer));
    });
    chosen.resize(std::min<size_t>(chosen.size(), ranks));
    std::ranges::sort(chosen, {}, &Trainer::id);
    // A leaver that alone holds the state stays for one more generation, to hand it over.
    if (source_->leaving && !chosen.empty()) chosen.push_back(source_);

    const auto missing = std::min(headcount - incompatible, ranks) - std::ssize(chosen);
    if (std::ssize(chosen) < input_.size.min) {
      // Whoever is left may fail next, so the state goes to disk before a leaver is let go.
      plan_.released = IdsOf(leavers);
      Settle(Action::kSaveAndWait, absl::StrCat("trainers: ", ready.size(),
                                                " ready, and workers.min is ", input_.size.min));
      if (incompatible > 0)
        absl::StrAppend(&plan_.reason, ", but ", incompatible, " run another version of Lockstep");
    } else if (FollowsRestore() && input_.now < input_.last_call_ends && missing > 0) {
      // Starting with the first trainer that is ready would cost a regroup for each of the others.
      Settle(Action::kWait, absl::StrCat(missing, " more trainers to start"));
    } else {
      plan_.released = IdsOf(leavers);
      std::erase(plan_.released, source_->id);
      AssignRanks(chosen);
    }
  }

  void AssignRanks(const TrainerList& chosen) {
    const TrainerList ranked = InRankOrder(chosen);
    const TrainerList joiners = Where(chosen, std::not_fn(IsMember));
    const auto rank_of = [&](const Trainer* trainer) {
      const auto found = std::ranges::find(ranked, trainer);
      return found == ranked.end() ? trainer->record.rank()
                                   : static_cast<int>(found - ranked.begin());
    };
    const bool restored = FollowsRestore();
    GenerationRecord& next = plan_.generation;
    next.set_number(input_.generation.number() + 1);
    next.set_world_size(static_cast<int32_t>(ranked.size()));
    *next.mutable_position() = source_->position();
    next.set_check_links(plan_.group_failures.count > 0 ||
                         std::ranges::any_of(joiners, [&](const Trainer* joiner) {
                           return input_.suspect_workers.contains(joiner->worker);
                         }));
    for (const Trainer* trainer : ranked) {
      const bool receives = !trainer->HoldsStateOf(*source_);
      plan_.members.push_back({trainer->id, receives});
      if (trainer->record.generation() == 0 && !restored) next.set_has_newcomer(true);
      // A member that is behind has not run the latest steps, so it could not report their logs.
      const bool can_lead = !receives || restored;
      if (can_lead && (plan_.owner.empty() || trainer->id == input_.owner))
        plan_.owner = trainer->id;
    }
    if (plan_.owner.empty()) plan_.owner = ranked[0]->id;
    if (std::ranges::any_of(plan_.members, &GenerationPlan::Member::receives))
      next.set_source_rank(rank_of(source_));

    GenerationRecord last = input_.generation;
    AddHaltReason(last, plan_.group_error);
    if (!joiners.empty()) {
      const std::string first = NameOfRank(rank_of(joiners[0]), joiners[0]->record.node());
      AddHaltReason(last, next.number() == 1 ? "the job started"
                                             : NameOfSeveral(first, joiners.size()) + " joined");
    }
    Settle(Action::kBegin, absl::StrJoin(last.reasons(), "; "));
  }

  const PlanInput& input_;
  const TrainerList live_;
  const Trainer* source_ = nullptr;
  GenerationPlan plan_;
};

}  // namespace

GenerationPlan PlanGeneration(const PlanInput& input) { return Planner(input).Run(); }

bool HoldsCurrentState(const Trainer& trainer, const GenerationRecord& generation,
                       const TrainerId& restorer) {
  if (!trainer.holds_state()) return false;
  // A trainer that was dropped still holds the job's state, until a generation begins without it.
  return restorer.empty() ? trainer.record.generation() == generation.number()
                          : trainer.id == restorer;
}

void AddHaltReason(GenerationRecord& generation, const std::string& reason) {
  if (!reason.empty() && generation.reasons_size() < kReasonsShown &&
      !absl::c_linear_search(generation.reasons(), reason)) {
    generation.add_reasons(reason);
  }
}

}  // namespace lockstep::coordinator
