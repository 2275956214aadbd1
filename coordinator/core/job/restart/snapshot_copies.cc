#include "coordinator/core/job/restart/snapshot_copies.h"

#include <algorithm>
#include <ranges>

namespace lockstep::coordinator {

SnapshotCopies::SnapshotCopies(const std::map<WorkerId, v1::SnapshotReport>& reports,
                               const Nodes& nodes, int64_t first_id) {
  for (const auto& [worker, report] : reports) {
    const auto node = nodes.find(worker);
    if (node == nodes.end() || !node->second.reachable()) continue;
    for (const v1::Shards& shards : report.held()) Add(worker, shards, &Places::holders);
    for (const v1::Shards& shards : report.stored()) Add(worker, shards, &Places::readers);
  }
  snapshots_.erase(snapshots_.begin(), snapshots_.lower_bound(first_id));
}

void SnapshotCopies::Add(const WorkerId& worker, const v1::Shards& shards, Workers Places::* list) {
  for (const int rank : shards.ranks()) {
    Entry& entry = snapshots_[shards.snapshot().id()];
    // The ranks agree on the boundary, but need not count the same steps up to it.
    if (entry.ranks.empty() || rank == 0) entry.snapshot = shards.snapshot();
    (entry.ranks[rank].*list).push_back(worker);
  }
}

const SnapshotCopies::Places& SnapshotCopies::Find(int64_t id, int rank) const {
  const auto entry = snapshots_.find(id);
  if (entry == snapshots_.end()) return nowhere_;
  const auto places = entry->second.ranks.find(rank);
  return places == entry->second.ranks.end() ? nowhere_ : places->second;
}

std::optional<v1::Snapshot> SnapshotCopies::WholeIn(int64_t id, Workers Places::* list) const {
  const auto entry = snapshots_.find(id);
  if (entry == snapshots_.end() || entry->second.snapshot.world_size() < 1) return std::nullopt;
  for (int rank = 0; rank < entry->second.snapshot.world_size(); ++rank) {
    if ((Find(id, rank).*list).empty()) return std::nullopt;
  }
  return entry->second.snapshot;
}

std::optional<v1::Snapshot> SnapshotCopies::WholeInMemory(int64_t id) const {
  return WholeIn(id, &Places::holders);
}

std::optional<v1::Snapshot> SnapshotCopies::WholeInStorage(int64_t id) const {
  return WholeIn(id, &Places::readers);
}

std::optional<v1::Snapshot> SnapshotCopies::NewestWhole() const {
  for (const Entry& entry : snapshots_ | std::views::reverse | std::views::values) {
    const int size = entry.snapshot.world_size();
    const auto is_somewhere = [&](int rank) { return entry.ranks.contains(rank); };
    if (size > 0 && std::ranges::all_of(std::views::iota(0, size), is_somewhere))
      return entry.snapshot;
  }
  return std::nullopt;
}

}  // namespace lockstep::coordinator
