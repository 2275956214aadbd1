#include "coordinator/core/job/restart/snapshot_round.h"

#include <algorithm>
#include <utility>

#include <absl/algorithm/container.h>
#include <absl/strings/str_cat.h>

namespace lockstep::coordinator {

const v1::SnapshotReport* SnapshotRound::ReportOf(const WorkerId& worker) const {
  const auto report = reports.find(worker);
  return report != reports.end() && nodes.at(worker).reachable() ? &report->second : nullptr;
}

bool SnapshotRound::Stays(const WorkerId& worker) const {
  const auto node = nodes.find(worker);
  return node != nodes.end() && node->second.ready();
}

std::set<WorkerId> SnapshotRound::SoleHolders(const v1::Snapshot& snapshot) const {
  std::set<WorkerId> sole;
  const auto stays = [&](const WorkerId& worker) { return Stays(worker); };
  for (int rank = 0; rank < snapshot.world_size(); ++rank) {
    const auto& holders = copies.Holders(snapshot.id(), rank);
    if (holders.size() == 1 || std::ranges::none_of(holders, stays))
      sole.insert(holders.begin(), holders.end());
  }
  return sole;
}

std::string SnapshotRound::PathOf(const v1::Snapshot& snapshot) const {
  return absl::StrCat(folder, "/", snapshot.id());
}

void SnapshotRound::OrderFetch(const WorkerId& worker, const v1::Snapshot& snapshot, int rank,
                               const std::optional<WorkerId>& source) {
  v1::Fetch wanted;
  if (source) *wanted.mutable_source() = reports.at(*source).peer();
  auto& fetches = *orders[worker].mutable_fetches();
  const auto same = std::ranges::find_if(fetches, [&](const v1::Fetch& fetch) {
    return fetch.shards().snapshot().id() == snapshot.id() &&
           fetch.source().address() == wanted.source().address();
  });
  v1::Fetch& fetch = same == fetches.end() ? *fetches.Add() = std::move(wanted) : *same;
  *fetch.mutable_shards()->mutable_snapshot() = snapshot;
  fetch.mutable_shards()->add_ranks(rank);
}

std::vector<WorkerId> SnapshotRound::Ring() const {
  std::vector<WorkerId> ring;
  for (const WorkerId& worker : owners) {
    if ((ring.empty() || ring.back() != worker) && Stays(worker)) ring.push_back(worker);
  }
  // A gang on one node borrows a neighbour, and stays with the one that it has.
  for (const bool known : {true, false}) {
    for (const auto& [worker, node] : nodes) {
      if (ring.size() >= 2) return ring;
      if (reports.contains(worker) == known && node.ready() &&
          node_filter.Accepts(worker, node, now) && !absl::c_linear_search(ring, worker)) {
        ring.push_back(worker);
      }
    }
  }
  return ring;
}

bool SnapshotRound::Mirror(const v1::Snapshot& snapshot) {
  const std::vector<WorkerId> ring = Ring();
  const auto stays = [&](const WorkerId& worker) { return Stays(worker); };
  bool mirrored = true;
  for (int rank = 0; rank < snapshot.world_size() && !ring.empty(); ++rank) {
    const auto& holders = copies.Holders(snapshot.id(), rank);
    if (holders.empty() || std::ranges::count_if(holders, stays) >= 2) continue;
    const WorkerId& source = holders.front();
    const auto place = static_cast<size_t>(std::ranges::find(ring, source) - ring.begin());
    const WorkerId& neighbour = ring[(place + 1) % ring.size()];
    if (absl::c_linear_search(holders, neighbour)) continue;
    OrderFetch(neighbour, snapshot, rank, source);
    const v1::SnapshotReport* report = ReportOf(neighbour);
    if (report == nullptr || report->fetch_failed() != snapshot.id()) mirrored = false;
  }
  return mirrored;
}

}  // namespace lockstep::coordinator
