#include "coordinator/core/job/restart/snapshot_resume.h"

#include <algorithm>
#include <optional>

#include <absl/algorithm/container.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/protocol.h"
#include "coordinator/core/job/trainer.h"

namespace lockstep::coordinator {
namespace {

// Returns whether `best` is known to be the best that the gang can get.
absl::StatusOr<bool> HasLookedEverywhere(int64_t gang, const std::optional<v1::Snapshot>& best,
                                         const SnapshotRecord& record, const SnapshotRound& round) {
  const bool is_newest = best && record.has_newest() && best->id() >= record.newest().id();
  if (is_newest && round.copies.WholeInMemory(best->id())) return true;
  for (const WorkerId& worker : round.owners) {
    const v1::SnapshotReport* report = round.ReportOf(worker);
    if (report == nullptr || report->listed() != gang) return false;
    if (!report->refusal().empty()) return BadInput(Clipped(report->refusal(), kMessageBytes));
  }
  return is_newest || !round.awaits_workers;
}

// What a gang had half handed in may take the room that the resume needs.
void DropLaterThan(const v1::Snapshot& snapshot, SnapshotRound& round) {
  for (const auto& [worker, report] : round.reports) {
    for (const v1::Shards& shards : report.held()) {
      if (shards.snapshot().id() > snapshot.id())
        round.orders[worker].add_drop(shards.snapshot().id());
    }
  }
}

// Returns whether each rank's worker has its shard already.
bool DeliverShards(const v1::Snapshot& snapshot, SnapshotRecord& record, SnapshotRound& round) {
  bool delivered = true;
  for (int rank = 0; const WorkerId& owner : round.owners) {
    const auto& holders = round.copies.Holders(snapshot.id(), rank);
    const auto& readers = round.copies.Readers(snapshot.id(), rank);
    const v1::SnapshotReport* report = round.ReportOf(owner);
    const bool has_failed = report != nullptr && report->fetch_failed() == snapshot.id() &&
                            !absl::c_linear_search(holders, owner);
    if (holders.empty() || (has_failed && absl::c_linear_search(readers, owner))) {
      // A shard that only another node can read takes the way through that node's memory.
      const WorkerId& reader = absl::c_linear_search(readers, owner) ? owner : readers.front();
      round.OrderFetch(reader, snapshot, rank, std::nullopt);
      record.set_resumed_from_storage(true);
    } else if (!absl::c_linear_search(holders, owner)) {
      round.OrderFetch(owner, snapshot, rank, has_failed ? holders.back() : holders.front());
    }
    delivered = delivered && absl::c_linear_search(holders, owner);
    ++rank;
  }
  return delivered;
}

}  // namespace

absl::Status PlanResume(int64_t gang, SnapshotRecord& record, SnapshotRound& round,
                        EventLog& event_log) {
  const std::optional<v1::Snapshot> best = round.copies.NewestWhole();
  ASSIGN_OR_RETURN(const bool is_best, HasLookedEverywhere(gang, best, record, round));
  if (!is_best) return absl::OkStatus();
  if (best && best->world_size() != record.world_size()) {
    return BadInput("the snapshot in ", round.PathOf(*best), " is of ", best->world_size(),
                    " processes, not ", record.world_size(),
                    "; run as many again, or start over with --fresh");
  }
  if (best && !DeliverShards(*best, record, round)) {
    DropLaterThan(*best, round);
    return absl::OkStatus();
  }

  const v1::Snapshot& resumed = *record.mutable_resumed() = best.value_or(v1::Snapshot());
  if (resumed.id() < record.newest().id()) {
    event_log.Warn(
        absl::StrCat("the snapshot of step ", record.newest().step(), " was lost with its nodes, ",
                     best ? absl::StrCat("so the script goes back to step ", resumed.step())
                          : "and no other is left, so the script starts from its beginning"),
        round.now);
  }
  event_log.NoteStep(resumed.step());
  if (resumed.id() != record.newest().id()) record.set_newest_time(UnixSeconds(round.now));
  if (!best) {
    record.clear_newest();
    return absl::OkStatus();
  }
  *record.mutable_newest() = resumed;
  if (record.stored().empty() && round.copies.WholeInStorage(resumed.id()))
    *record.add_stored() = resumed;
  return absl::OkStatus();
}

}  // namespace lockstep::coordinator
