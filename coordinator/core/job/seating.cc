#include "coordinator/core/job/seating.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <tuple>

namespace lockstep::coordinator {
namespace {

auto Advancement(const Trainer& trainer) {
  const v1::Holding& holding = trainer.status.holding();
  return std::tuple(holding.generation(), holding.position().step(), holding.position().epoch());
}

}  // namespace

Trainer* Furthest(std::span<Trainer* const> trainers) {
  const auto merit = [](const Trainer* trainer) {
    return std::tuple(trainer->holds_state(), Advancement(*trainer), !trainer->leaving);
  };
  const auto best = std::ranges::max_element(trainers, {}, merit);
  return best != trainers.end() && (*best)->holds_state() ? *best : nullptr;
}

bool HoldsSameState(const Trainer& trainer, const Trainer& source) {
  return trainer.holds_state() && Advancement(trainer) == Advancement(source);
}

std::vector<Trainer*> InRankOrder(std::vector<Trainer*> trainers) {
  std::map<std::string_view, size_t> node_order;
  for (const Trainer* trainer : trainers) {
    node_order.try_emplace(trainer->record.worker(), node_order.size());
  }
  std::vector<std::tuple<size_t, int, std::string_view, Trainer*>> places;
  places.reserve(trainers.size());
  for (Trainer* trainer : trainers) {
    places.emplace_back(node_order.at(trainer->record.worker()), trainer->record.slot(),
                        trainer->id.str(), trainer);
  }
  std::ranges::sort(places);
  std::ranges::transform(places, trainers.begin(),
                         [](const auto& place) { return std::get<Trainer*>(place); });
  return trainers;
}

Trainer* MostExpendable(std::span<Trainer* const> candidates, std::span<Trainer* const> members) {
  // Of several that hold the furthest state, this is the oldest.
  const Trainer* source = Furthest(members);
  return *std::ranges::max_element(candidates, {}, [&](const Trainer* trainer) {
    return std::pair(trainer != source, trainer->id.str());
  });
}

std::optional<BrokenLink> WorstLink(std::span<Trainer* const> members) {
  std::map<int, Trainer*> by_rank;
  for (Trainer* member : members) by_rank[member->record.rank()] = member;
  std::map<int, std::set<int>> broken;
  size_t most = 0;
  for (const auto& [rank, member] : by_rank) {
    for (const int peer : member->status.unreachable()) {
      if (!by_rank.contains(peer)) continue;  // It has died, which explains it.
      broken[rank].insert(peer);
      broken[peer].insert(rank);
      most = std::max({most, broken[rank].size(), broken[peer].size()});
    }
  }
  std::vector<Trainer*> worst;
  for (const auto& [rank, peers] : broken) {
    if (peers.size() == most) worst.push_back(by_rank.at(rank));
  }
  if (worst.empty()) return std::nullopt;
  Trainer* blamed = MostExpendable(worst, members);
  Trainer* peer = by_rank.at(*broken.at(blamed->record.rank()).begin());
  // However many newcomers cannot reach it, a trainer that has the state is not given up for them.
  const Trainer* source = Furthest(members);
  if (source != nullptr && HoldsSameState(*blamed, *source) && !HoldsSameState(*peer, *source)) {
    std::swap(blamed, peer);
  }
  return BrokenLink{blamed, peer};
}

}  // namespace lockstep::coordinator
