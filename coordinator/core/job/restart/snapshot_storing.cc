#include "coordinator/core/job/restart/snapshot_storing.h"

#include <algorithm>

#include <absl/algorithm/container.h>

namespace lockstep::coordinator {
namespace {

// A snapshot is stored at least this often, unless that would keep the storage too busy.
constexpr absl::Duration kTimeBetweenStores = absl::Minutes(5);
// After a store, the storage rests this many times as long as the store took.
constexpr int kRestPerStore = 4;
// The older one serves if the newer turns out to be damaged.
constexpr int kStoredSnapshots = 2;

void OrderWrites(const v1::Snapshot& snapshot, SnapshotRound& round) {
  // Rank 0's node goes first, so that the others can leave out what it has written for them.
  const bool first_is_written = !round.copies.Readers(snapshot.id(), 0).empty();
  std::optional<WorkerId> first;
  for (int rank = 0; rank < snapshot.world_size(); ++rank) {
    if (!round.copies.Readers(snapshot.id(), rank).empty()) continue;
    const auto& holders = round.copies.Holders(snapshot.id(), rank);
    const bool by_owner =
        rank < std::ssize(round.owners) && absl::c_linear_search(holders, round.owners[rank]);
    const WorkerId& writer = by_owner ? round.owners[rank] : holders.front();
    if (!first) first = writer;
    if (!first_is_written && writer != *first) continue;
    v1::Shards& shards = *round.orders[writer].mutable_store();
    *shards.mutable_snapshot() = snapshot;
    shards.add_ranks(rank);
  }
}

}  // namespace

const v1::Snapshot& SnapshotStoring::newest() const {
  return record_.stored().empty() ? v1::Snapshot::default_instance() : *record_.stored().rbegin();
}

std::optional<v1::Snapshot> SnapshotStoring::Plan(SnapshotRound& round) {
  if (round.goal == SnapshotGoal::kDiscard) writing_.reset();
  std::optional<v1::Snapshot> written;
  if (writing_) written = NoteEnd(v1::Snapshot(*writing_), round);
  if (!writing_ && IsDue(round)) {
    writing_ = record_.newest();
    tried_ = record_.newest().id();
    began_ = round.now;
  }
  if (writing_) OrderWrites(*writing_, round);
  OrderErasures(round);
  return written;
}

std::optional<v1::Snapshot> SnapshotStoring::NoteEnd(const v1::Snapshot& snapshot,
                                                     const SnapshotRound& round) {
  const bool whole = round.copies.WholeInStorage(snapshot.id()).has_value();
  const auto has_failed = [&](const auto& entry) {
    return entry.second.store_failed() == snapshot.id();
  };
  if (whole || !round.copies.WholeInMemory(snapshot.id()) ||
      std::ranges::any_of(round.reports, has_failed)) {
    ended_ = round.now;
    writing_.reset();
    // A node that was lost on the way leaves the writing to the next holder, after the restart.
    if (!whole && std::ranges::none_of(round.reports, has_failed)) --tried_;
  }
  if (!whole) return std::nullopt;
  *record_.add_stored() = snapshot;
  if (record_.stored_size() > kStoredSnapshots) record_.mutable_stored()->DeleteSubrange(0, 1);
  return snapshot;
}

bool SnapshotStoring::IsDue(const SnapshotRound& round) const {
  using enum SnapshotGoal;
  const v1::Snapshot& candidate = record_.newest();
  if (candidate.id() <= std::max(tried_, newest().id()) || round.goal == kStop ||
      round.goal == kDiscard || !round.copies.WholeInMemory(candidate.id())) {
    return false;
  }
  const auto leaves = [&](const WorkerId& worker) { return !round.Stays(worker); };
  if (round.goal >= kRest || std::ranges::any_of(round.SoleHolders(candidate), leaves)) return true;
  if (every_steps_ == 0) return false;
  if (tried_ == 0) return true;
  return round.now > ended_ + kRestPerStore * (ended_ - began_) &&
         (candidate.step() >= newest().step() + every_steps_ ||
          round.now > ended_ + kTimeBetweenStores);
}

void SnapshotStoring::OrderErasures(SnapshotRound& round) const {
  // A job that never gets to store a snapshot leaves the folder as it has found it.
  const auto is_outdated = [&](int64_t id) {
    return tried_ != 0 && id < newest().id() &&
           std::ranges::find(record_.stored(), id, &v1::Snapshot::id) == record_.stored().end();
  };
  for (const auto& [worker, report] : round.reports) {
    for (const v1::Shards& shards : report.stored()) {
      const int64_t id = shards.snapshot().id();
      if (round.goal == SnapshotGoal::kDiscard || is_outdated(id))
        round.orders[worker].add_erase(id);
    }
  }
}

}  // namespace lockstep::coordinator
