#include "coordinator/core/job/restart/snapshot_ledger.h"

#include <algorithm>
#include <set>

#include <absl/algorithm/container.h>
#include <absl/strings/str_cat.h>

#include "common/base/messages.h"
#include "common/base/text.h"
#include "common/job/snapshot_folder.h"
#include "common/net/protocol.h"

namespace lockstep::coordinator {
namespace {

// A snapshot is stored at least this often, unless that would keep the storage too busy.
constexpr absl::Duration kTimeBetweenStores = absl::Minutes(5);
// After a store, the storage rests this many times as long as the store took.
constexpr int kRestPerStore = 4;
// The older one serves if the newer turns out to be damaged.
constexpr int kStoredSnapshots = 2;

bool IsReachable(const Nodes& nodes, const WorkerId& worker) {
  const auto node = nodes.find(worker);
  return node != nodes.end() && node->second.reachable();
}

bool IsStaying(const Nodes& nodes, const WorkerId& worker) {
  return IsReachable(nodes, worker) && nodes.at(worker).open();
}

}  // namespace

SnapshotLedger::SnapshotLedger(JobRecord& job, Roster& roster, const NodeFilter& node_filter,
                               EventLog& event_log)
    : job_(job),
      record_(*job.mutable_snapshots()),
      roster_(roster),
      node_filter_(node_filter),
      event_log_(event_log),
      series_(SnapshotSeries(job.spec())) {}

void SnapshotLedger::OnReport(const WorkerId& worker, const v1::SnapshotReport& report) {
  reports_[worker] = report;
}

void SnapshotLedger::OnGangStarted() {
  record_.clear_resumed();
  record_.clear_resumed_from_storage();
  record_.clear_checked();
  invitation_.reset();
  stopped_at_ = 0;
  owners_.clear();
  // The old verdict must not reach a worker together with the new assignments.
  for (auto& [worker, orders] : orders_) {
    orders.clear_resume_from();
    orders.clear_invitation();
  }
}

std::map<int, const v1::ScriptStatus*> SnapshotLedger::Scripts() const {
  std::map<int, const v1::ScriptStatus*> scripts;
  for (const auto& [worker, report] : reports_) {
    for (const v1::ScriptStatus& script : report.scripts()) {
      if (const Trainer* trainer = roster_.Find(TrainerId(script.trainer())))
        scripts[trainer->record.rank()] = &script;
    }
  }
  return scripts;
}

bool SnapshotLedger::training() const {
  const auto scripts = Scripts();
  return scripts.contains(0) && scripts.at(0)->training();
}

void SnapshotLedger::Advance(Goal goal, const Nodes& nodes, absl::Time now) {
  std::erase_if(reports_, [&](const auto& entry) { return !nodes.contains(entry.first); });
  if (!active() && !roster_.empty() && (job_.spec().snapshots() || !Scripts().empty()))
    Activate(now);
  done_ = !active();
  if (!active()) return;
  if (owners_.empty()) {
    for (const Trainer* trainer : roster_.All()) owners_.push_back(trainer->worker);
  }
  PassOnMessages(now);

  Round round{goal, nodes, now, SnapshotCopies(reports_, nodes, record_.first_id())};
  if (goal == Goal::kTrain || goal == Goal::kStop) {
    if (!record_.has_resumed()) PlanResume(round);
    if (record_.has_resumed()) PlanInvitation(round);
  } else if (invitation_ && stopped_at_ == 0) {
    // The gang may have handed in a whole snapshot just before its end.
    if (const auto whole = round.copies.WholeInMemory(invitation_->id());
        whole && Mirror(*whole, round)) {
      Adopt(*whole, round);
    }
  }
  AnnounceResume(now);
  if (record_.has_resumed() || goal != Goal::kTrain) {
    if (record_.has_newest() && goal < Goal::kLeave) Mirror(record_.newest(), round);
    if (goal != Goal::kDiscard) PlanStore(round);
    PlanRemovals(round);
  }
  done_ = IsDone(round);
  Publish(round);
}

void SnapshotLedger::Activate(absl::Time now) {
  record_.set_world_size(job_.gang().size());
  if (job_.fresh()) record_.set_first_id(absl::ToUnixMillis(now));
}

void SnapshotLedger::PassOnMessages(absl::Time now) {
  const auto pass_on = [&](const auto& message) {
    for (const std::string& warning : message.warnings())
      event_log_.WarnOnce(Clipped(warning, kMessageBytes), now);
    if (refusal_.empty()) refusal_ = Clipped(message.refusal(), kMessageBytes);
  };
  for (const auto& [worker, report] : reports_) pass_on(report);
  for (const auto& [rank, script] : Scripts()) pass_on(*script);
}

void SnapshotLedger::PlanResume(Round& round) {
  const std::optional<v1::Snapshot> best = round.copies.NewestWhole();
  if (!HasLookedEverywhere(best, round)) return;
  if (best && best->world_size() != world_size()) {
    refusal_ = absl::StrCat("the snapshot in ", PathOf(*best), " is of ", best->world_size(),
                            " processes, not ", world_size(),
                            "; run as many again, or start over with --fresh");
    return;
  }
  if (best && !DeliverShards(*best, round)) return;
  *record_.mutable_resumed() = best.value_or(v1::Snapshot());
  if (record_.resumed().id() < record_.newest().id()) {
    event_log_.Warn(
        absl::StrCat("the snapshot of step ", record_.newest().step(), " was lost with its nodes, ",
                     best ? absl::StrCat("so the script goes back to step ", best->step())
                          : "and no other is left, so the script starts from its beginning"),
        round.now);
  }
  if (best && best->id() != record_.newest().id()) record_.set_newest_time(UnixSeconds(round.now));
  if (best) *record_.mutable_newest() = *best;
  if (!best) record_.clear_newest();
  if (best && record_.stored().empty() && round.copies.WholeInStorage(best->id()))
    *record_.add_stored() = *best;
  event_log_.NoteStep(record_.resumed().step());
}

bool SnapshotLedger::HasLookedEverywhere(const std::optional<v1::Snapshot>& best,
                                         Round& round) const {
  const bool is_newest = best && record_.has_newest() && best->id() >= record_.newest().id();
  if (is_newest && round.copies.WholeInMemory(best->id())) return true;
  bool listed = true;
  for (const WorkerId& worker : owners_) {
    round.orders[worker].set_list(job_.gang().number());
    const auto report = reports_.find(worker);
    listed = listed && report != reports_.end() && report->second.listed() == job_.gang().number();
  }
  if (!listed || is_newest || !record_.has_newest()) return listed;
  // A worker whose connection has only just broken may come back with the newest snapshot.
  return std::ranges::none_of(reports_, [&](const auto& entry) {
    const Node& node = round.nodes.at(entry.first);
    return !node.connected && !node.lost && !entry.second.held().empty();
  });
}

bool SnapshotLedger::DeliverShards(const v1::Snapshot& snapshot, Round& round) {
  bool delivered = true;
  for (int rank = 0; const WorkerId& owner : owners_) {
    const auto& holders = round.copies.Holders(snapshot.id(), rank);
    const auto& readers = round.copies.Readers(snapshot.id(), rank);
    if (holders.empty()) {
      // A shard that only another node can read takes the way through that node's memory.
      OrderFetch(absl::c_linear_search(readers, owner) ? owner : readers.front(), snapshot, rank,
                 std::nullopt, round);
      record_.set_resumed_from_storage(true);
    } else if (!absl::c_linear_search(holders, owner)) {
      OrderFetch(owner, snapshot, rank, holders.front(), round);
    }
    delivered = delivered && absl::c_linear_search(holders, owner);
    ++rank;
  }
  return delivered;
}

void SnapshotLedger::AnnounceResume(absl::Time now) {
  if (record_.resumed().id() == 0 || record_.checked()) return;
  const auto scripts = Scripts();
  if (std::ssize(scripts) < world_size() ||
      !std::ranges::all_of(scripts, [](const auto& entry) { return entry.second->training(); })) {
    return;
  }
  record_.set_checked(true);
  v1::ResumedEvent& event = *event_log_.Add(now).mutable_resumed();
  event.set_step(record_.resumed().step());
  if (record_.resumed_from_storage()) event.set_path(PathOf(record_.resumed()));
  event.set_exact(
      std::ranges::none_of(scripts, [](const auto& entry) { return entry.second->inexact(); }));
}

void SnapshotLedger::PlanInvitation(Round& round) {
  if (stopped_at_ != 0) return;
  const bool last = round.goal == Goal::kStop;
  const auto scripts = Scripts();
  if (invitation_) {
    const auto has_missed = [&](const auto& entry) {
      return entry.second->missed() == invitation_->id();
    };
    if (const auto whole = round.copies.WholeInMemory(invitation_->id())) {
      if (!Mirror(*whole, round)) return;
      if (invitation_->last()) stopped_at_ = whole->id();
      return Adopt(*whole, round);
    }
    if (invitation_->last() != last || std::ranges::any_of(scripts, has_missed)) {
      invitation_.reset();
    } else if (scripts.contains(0) && scripts.at(0)->proposal().id() == invitation_->id()) {
      invitation_->set_boundary(scripts.at(0)->proposal().boundary());
    }
  }
  if (invitation_) return;
  for (const auto& [worker, report] : reports_) {
    if (!IsReachable(round.nodes, worker)) continue;
    for (const v1::Shards& shards : report.held()) {
      if (shards.snapshot().id() != record_.newest().id()) return;
    }
  }
  last_id_ = std::max({absl::ToUnixMillis(round.now), last_id_ + 1, record_.newest().id() + 1});
  invitation_.emplace().set_id(last_id_);
  invitation_->set_last(last);
}

std::vector<WorkerId> SnapshotLedger::Ring(const Round& round) const {
  std::vector<WorkerId> ring;
  for (const WorkerId& worker : owners_) {
    if ((ring.empty() || ring.back() != worker) && IsStaying(round.nodes, worker))
      ring.push_back(worker);
  }
  // A gang on one node borrows a neighbour, and stays with the one that it has.
  for (const bool known : {true, false}) {
    for (const auto& [worker, node] : round.nodes) {
      if (ring.size() >= 2) return ring;
      if (reports_.contains(worker) == known && IsStaying(round.nodes, worker) &&
          node_filter_.Accepts(worker, node, round.now) && !absl::c_linear_search(ring, worker)) {
        ring.push_back(worker);
      }
    }
  }
  return ring;
}

bool SnapshotLedger::Mirror(const v1::Snapshot& snapshot, Round& round) const {
  const std::vector<WorkerId> ring = Ring(round);
  bool mirrored = true;
  for (int rank = 0; rank < snapshot.world_size() && !ring.empty(); ++rank) {
    const auto& holders = round.copies.Holders(snapshot.id(), rank);
    const auto stays = [&](const WorkerId& worker) { return IsStaying(round.nodes, worker); };
    if (holders.empty() || std::ranges::count_if(holders, stays) >= 2) continue;
    const WorkerId& source = holders.front();
    const auto place = static_cast<size_t>(std::ranges::find(ring, source) - ring.begin());
    const WorkerId& neighbour = ring[(place + 1) % ring.size()];
    if (absl::c_linear_search(holders, neighbour)) continue;
    OrderFetch(neighbour, snapshot, rank, source, round);
    const auto report = reports_.find(neighbour);
    if (report == reports_.end() || report->second.fetch_failed() != snapshot.id())
      mirrored = false;
  }
  return mirrored;
}

void SnapshotLedger::Adopt(const v1::Snapshot& snapshot, const Round& round) {
  *record_.mutable_newest() = snapshot;
  record_.set_newest_time(UnixSeconds(round.now));
  if (stopped_at_ == 0) invitation_.reset();
  event_log_.NoteStep(snapshot.step());
  newest_.Clear();
  for (const auto& [rank, script] : Scripts()) {
    newest_.set_cost_seconds(std::max(newest_.cost_seconds(), script->cost_seconds()));
    newest_.set_bytes(std::max(newest_.bytes(), script->bytes()));
  }
  newest_.set_step(snapshot.step());
  NoteHolders(round);
  *event_log_.Add(round.now).mutable_snapshot() = newest_;
}

void SnapshotLedger::NoteHolders(const Round& round) {
  std::set<std::string> names;
  for (int rank = 0; rank < world_size(); ++rank) {
    for (const WorkerId& holder : round.copies.Holders(record_.newest().id(), rank))
      names.insert(round.nodes.at(holder).name);
  }
  newest_.mutable_nodes()->Assign(names.begin(), names.end());
}

bool SnapshotLedger::IsStoreDue(const Round& round) const {
  const v1::Snapshot& newest = record_.newest();
  const v1::Snapshot& stored =
      record_.stored().empty() ? v1::Snapshot::default_instance() : *record_.stored().rbegin();
  if (newest.id() <= std::max(store_tried_, stored.id()) ||
      !round.copies.WholeInMemory(newest.id())) {
    return false;
  }
  if (round.goal >= Goal::kRest) return true;
  if (round.goal == Goal::kStop) return false;
  const auto leaves = [&](const WorkerId& worker) { return !round.nodes.at(worker).open(); };
  if (std::ranges::any_of(SoleHolders(round), leaves)) return true;
  const int64_t every_steps = job_.spec().checkpoint().every_steps();
  if (every_steps == 0) return false;
  if (store_tried_ == 0) return true;
  return round.now > store_ended_ + kRestPerStore * (store_ended_ - store_began_) &&
         (newest.step() >= stored.step() + every_steps ||
          round.now > store_ended_ + kTimeBetweenStores);
}

void SnapshotLedger::PlanStore(Round& round) {
  if (storing_) {
    const int64_t id = storing_->id();
    const bool whole = round.copies.WholeInStorage(id).has_value();
    const auto has_failed = [&](const auto& entry) { return entry.second.store_failed() == id; };
    if (whole) {
      *record_.add_stored() = *storing_;
      if (record_.stored_size() > kStoredSnapshots) record_.mutable_stored()->DeleteSubrange(0, 1);
      v1::SnapshotEvent& event = *event_log_.Add(round.now).mutable_snapshot() = newest_;
      event.set_step(storing_->step());
      event.set_path(PathOf(*storing_));
    }
    if (whole || !round.copies.WholeInMemory(id) || std::ranges::any_of(reports_, has_failed)) {
      store_ended_ = round.now;
      storing_.reset();
    }
  }
  if (!storing_) {
    if (!IsStoreDue(round)) return;
    storing_ = record_.newest();
    store_tried_ = storing_->id();
    store_began_ = round.now;
  }
  // Rank 0's node goes first, so that the others can leave out what it has written for them.
  const bool first_is_written = !round.copies.Readers(storing_->id(), 0).empty();
  std::optional<WorkerId> first;
  for (int rank = 0; rank < storing_->world_size(); ++rank) {
    if (!round.copies.Readers(storing_->id(), rank).empty()) continue;
    const auto& holders = round.copies.Holders(storing_->id(), rank);
    const bool by_owner =
        rank < std::ssize(owners_) && absl::c_linear_search(holders, owners_[rank]);
    const WorkerId& writer = by_owner ? owners_[rank] : holders.front();
    if (!first) first = writer;
    if (!first_is_written && writer != *first) continue;
    v1::Shards& shards = *round.orders[writer].mutable_store();
    *shards.mutable_snapshot() = *storing_;
    shards.add_ranks(rank);
  }
}

void SnapshotLedger::PlanRemovals(Round& round) const {
  const bool discard = round.goal == Goal::kDiscard;
  std::set<int64_t> wanted;
  if (storing_ && !discard) wanted.insert(storing_->id());
  if (invitation_ && !discard) wanted.insert(invitation_->id());
  if (round.goal < Goal::kLeave) wanted.insert(record_.newest().id());
  if (round.goal == Goal::kLeave) {
    // What could not be stored stays in memory for a while, where the next job may find it.
    if (record_.stored().empty() || record_.stored().rbegin()->id() < record_.newest().id()) return;
    if (!storing_) wanted.clear();
  } else if (!record_.has_resumed() && !discard) {
    return;
  }
  // A job that never gets to store a snapshot leaves the folder as it has found it.
  const auto is_outdated = [&](int64_t id) {
    const auto is_it = [&](const v1::Snapshot& kept) { return kept.id() == id; };
    return store_tried_ != 0 && !record_.stored().empty() && id < record_.stored().rbegin()->id() &&
           std::ranges::none_of(record_.stored(), is_it);
  };
  for (const auto& [worker, report] : reports_) {
    for (const v1::Shards& shards : report.held()) {
      const int64_t id = shards.snapshot().id();
      if (!wanted.contains(id)) round.orders[worker].add_drop(id);
    }
    for (const v1::Shards& shards : report.stored()) {
      const int64_t id = shards.snapshot().id();
      if (discard || is_outdated(id)) round.orders[worker].add_erase(id);
    }
  }
  // A store that is under way would otherwise leave a snapshot behind.
  if (discard && storing_) {
    for (const WorkerId& worker : std::set(owners_.begin(), owners_.end()))
      round.orders[worker].add_erase(storing_->id());
  }
}

std::set<WorkerId> SnapshotLedger::SoleHolders(const Round& round) const {
  std::set<WorkerId> sole;
  for (int rank = 0; rank < record_.newest().world_size(); ++rank) {
    const auto& holders = round.copies.Holders(record_.newest().id(), rank);
    const auto stays = [&](const WorkerId& worker) { return IsStaying(round.nodes, worker); };
    if (holders.size() == 1 || std::ranges::none_of(holders, stays))
      sole.insert(holders.begin(), holders.end());
  }
  return sole;
}

bool SnapshotLedger::IsDone(const Round& round) const {
  if (round.goal == Goal::kStop) return stopped_at_ != 0;
  if (storing_ && round.goal != Goal::kDiscard) return false;
  return std::ranges::none_of(round.orders, [&](const auto& entry) {
    const auto& [worker, orders] = entry;
    const auto report = reports_.find(worker);
    if (report == reports_.end() || !IsReachable(round.nodes, worker)) return false;
    const auto is_erased = [&](const v1::Shards& shards) {
      return absl::c_linear_search(orders.erase(), shards.snapshot().id());
    };
    return !orders.fetches().empty() || !orders.drop().empty() || report->second.busy() ||
           std::ranges::any_of(report->second.stored(), is_erased);
  });
}

void SnapshotLedger::OrderFetch(const WorkerId& worker, const v1::Snapshot& snapshot, int rank,
                                const std::optional<WorkerId>& source, Round& round) const {
  v1::Fetch wanted;
  if (source) *wanted.mutable_source() = reports_.at(*source).peer();
  auto& fetches = *round.orders[worker].mutable_fetches();
  const auto same = std::ranges::find_if(fetches, [&](const v1::Fetch& fetch) {
    return fetch.shards().snapshot().id() == snapshot.id() &&
           fetch.source().address() == wanted.source().address();
  });
  v1::Fetch& fetch = same == fetches.end() ? *fetches.Add() = std::move(wanted) : *same;
  *fetch.mutable_shards()->mutable_snapshot() = snapshot;
  fetch.mutable_shards()->add_ranks(rank);
}

void SnapshotLedger::Publish(Round& round) {
  for (const auto& [worker, report] : reports_) round.orders.try_emplace(worker);
  for (const Trainer* trainer : roster_.All()) {
    v1::SnapshotOrders& orders = round.orders[trainer->worker];
    if (record_.has_resumed()) orders.set_resume_from(record_.resumed().id());
    if (invitation_) *orders.mutable_invitation() = *invitation_;
  }
  const bool in_transit = std::ranges::any_of(round.orders, [&](const auto& entry) {
    const auto report = reports_.find(entry.first);
    return !entry.second.fetches().empty() &&
           (report == reports_.end() || report->second.fetch_failed() != record_.newest().id());
  });
  if (storing_ || in_transit || round.goal == Goal::kStop) {
    for (const WorkerId& worker : SoleHolders(round)) round.orders[worker].set_needed(true);
  }
  for (auto& [worker, orders] : round.orders) {
    orders.set_job(job_.id());
    orders.set_series(series_);
    orders.set_dir(job_.spec().checkpoint().dir());
  }
  NoteHolders(round);
  const auto is_same = [](const auto& a, const auto& b) {
    return a.first == b.first && Same(a.second, b.second);
  };
  if (std::ranges::equal(orders_, round.orders, is_same)) return;
  orders_ = std::move(round.orders);
  new_orders_ = true;
}

std::string SnapshotLedger::PathOf(const v1::Snapshot& snapshot) const {
  return absl::StrCat(SeriesFolder(job_.spec().checkpoint().dir(), series_), "/", snapshot.id());
}

void SnapshotLedger::CompleteStatus(v1::JobStatus& status, absl::Time now) const {
  if (active() && !roster_.empty() && !record_.has_resumed())
    status.set_waiting_for("its snapshot to be found and fetched");
  if (!record_.has_newest() || job_.outcome().state() == v1::JOB_STATE_SUCCEEDED) return;
  v1::SnapshotSummary& summary = *status.mutable_snapshot();
  summary.set_step(record_.newest().step());
  summary.set_age_seconds(std::max(0.0, UnixSeconds(now) - record_.newest_time()));
  summary.set_cost_seconds(newest_.cost_seconds());
  summary.set_bytes(newest_.bytes());
  *summary.mutable_nodes() = newest_.nodes();
  if (record_.stored().empty()) return;
  summary.set_stored_step(record_.stored().rbegin()->step());
  summary.set_stored_path(PathOf(*record_.stored().rbegin()));
}

}  // namespace lockstep::coordinator
