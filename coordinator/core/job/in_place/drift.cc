#include "coordinator/core/job/in_place/drift.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "common/base/text.h"

namespace lockstep::coordinator {
namespace {

constexpr size_t kPiecesShown = 3;

auto InOrderOfTime(const v1::Position& position) {
  return std::tuple(position.step(), position.epoch(), position.passes(), position.closed());
}

// Returns the position of the state that the member has hashed, or null.
const v1::Position* HashedAt(const Trainer& member) {
  const v1::TrainerStatus& status = member.status;
  if (!member.holds_state()) return nullptr;
  if (status.digest().has_position()) return &status.digest().position();
  return status.phase() == v1::PHASE_AT_BARRIER ? &status.holding().position() : nullptr;
}

// A digest means the same to two members only if they got their states in the same generation.
auto Moment(const Trainer& member, const v1::Position& position) {
  return std::tuple(member.status.holding().generation(), InOrderOfTime(position));
}

std::string DifferingPieces(const v1::StateDigest& one, const v1::StateDigest& other) {
  std::set<std::string> names;
  for (const auto& [these, those] : {std::pair(&one, &other), std::pair(&other, &one)}) {
    for (const auto& [name, hash] : these->pieces()) {
      const auto found = those->pieces().find(name);
      if (found == those->pieces().end() || found->second != hash) names.insert(name);
    }
  }
  std::vector<std::string> shown(names.begin(), names.end());
  if (shown.size() > kPiecesShown) {
    shown.resize(kPiecesShown);
    shown.emplace_back("more");
  }
  return shown.empty() ? "" : Clipped(" in " + absl::StrJoin(shown, " and "), kMessageBytes);
}

// On a tie the oldest member's state counts as the usual one.
std::optional<Drift> CompareHashes(const std::vector<const Trainer*>& members) {
  std::map<std::string_view, int> votes;
  for (const Trainer* member : members) ++votes[member->status.state_hash()];
  if (votes.size() == 1) return std::nullopt;
  const Trainer* usual = *std::ranges::max_element(
      members, {}, [&](const Trainer* member) { return votes.at(member->status.state_hash()); });
  const Trainer* odd = *std::ranges::find_if(members, [&](const Trainer* member) {
    return member->status.state_hash() != usual->status.state_hash();
  });
  const int64_t step = HashedAt(*odd)->step();
  return Drift{step, absl::StrCat("after step ", step, " the state of ", odd->Name(),
                                  " differed from that of ", usual->Name(),
                                  DifferingPieces(odd->status.digest(), usual->status.digest()))};
}

}  // namespace

std::optional<Drift> FindDrift(std::span<Trainer* const> members) {
  std::map<decltype(Moment(*members[0], {})), std::vector<const Trainer*>> by_moment;
  for (const Trainer* member : members) {
    if (const v1::Position* position = HashedAt(*member)) {
      by_moment[Moment(*member, *position)].push_back(member);
    }
  }
  for (const auto& [moment, alike] : by_moment) {
    if (std::optional<Drift> drift = CompareHashes(alike)) return drift;
  }
  for (const Trainer* member : members) {
    if (!member->status.has_drift()) continue;
    const v1::Drift& seen = member->status.drift();
    return Drift{seen.step(), absl::StrCat("after step ", seen.step(), " the trainers differed in ",
                                           Clipped(seen.subject(), kMessageBytes))};
  }
  return std::nullopt;
}

bool IsCompared(const v1::Position& position, const Trainer& owner,
                std::span<Trainer* const> members, absl::Duration stall_after) {
  // The trainers of the first release compare at barriers only.
  if (!owner.status.has_digest()) return true;
  const auto can_compare = [&](const Trainer& member) {
    if (!owner.at_rest() || !member.heard() || member.HoldsStateOf(owner)) return true;
    // A member that stalls short of the end, as after a `break` on others only, never gets there.
    return member.holds_state() && !member.at_rest() &&
           !member.hang_detector.HasWaitedFor(stall_after);
  };
  const v1::Position* own = HashedAt(owner);
  const auto has_compared = [&](const Trainer& member) {
    const v1::Position* theirs = HashedAt(member);
    return own != nullptr && theirs != nullptr && InOrderOfTime(*own) >= InOrderOfTime(position) &&
           Moment(owner, *own) == Moment(member, *theirs);
  };
  return std::ranges::all_of(members, [&](const Trainer* member) {
    return member == &owner || !can_compare(*member) || has_compared(*member);
  });
}

}  // namespace lockstep::coordinator
