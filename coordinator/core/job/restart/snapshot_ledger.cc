#include "coordinator/core/job/restart/snapshot_ledger.h"

#include <algorithm>
#include <set>

#include <absl/strings/str_cat.h>

#include "common/base/messages.h"
#include "common/base/text.h"
#include "common/job/snapshot_folder.h"
#include "common/net/protocol.h"
#include "coordinator/core/job/restart/snapshot_resume.h"

namespace lockstep::coordinator {
namespace {

// The workers get this long to attach to a coordinator that has been restarted.
constexpr absl::Duration kTimeToAttach = absl::Seconds(3);
// A gang keeps its slots for this long while a worker fails to get its shards.
constexpr absl::Duration kTimeToDeliver = absl::Minutes(1);
constexpr absl::Duration kSlowStore = absl::Minutes(2);

}  // namespace

SnapshotLedger::SnapshotLedger(JobRecord& job, Roster& roster, const NodeFilter& node_filter,
                               EventLog& event_log)
    : job_(job),
      record_(*job.mutable_snapshots()),
      roster_(roster),
      node_filter_(node_filter),
      event_log_(event_log),
      series_(SnapshotSeries(job.spec())),
      folder_(SeriesFolder(job.spec().checkpoint().dir(), series_)),
      storing_(record_, job.spec().checkpoint().every_steps()) {}

void SnapshotLedger::OnGangStarted() {
  record_.clear_resumed();
  record_.clear_resumed_from_storage();
  record_.clear_checked();
  invitation_.reset();
  has_last_ = false;
  owners_.clear();
  undelivered_since_ = absl::InfiniteFuture();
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

void SnapshotLedger::Advance(SnapshotGoal goal, const Nodes& nodes, absl::Time now) {
  using enum SnapshotGoal;
  std::erase_if(reports_, [&](const auto& entry) { return !nodes.contains(entry.first); });
  if (!active() && !roster_.empty() && (job_.spec().snapshots() || !Scripts().empty())) {
    record_.set_world_size(job_.gang().size());
    if (job_.fresh()) record_.set_first_id(absl::ToUnixMillis(now));
  }
  if (!heard_all_at_) heard_all_at_ = record_.has_newest() ? now + kTimeToAttach : now;
  done_ = !active();
  if (!active()) return;
  if (owners_.empty()) {
    for (const Trainer* trainer : roster_.All()) owners_.push_back(trainer->worker);
  }
  PassOnMessages(now);

  SnapshotRound round{goal,     now,     nodes,   node_filter_,
                      reports_, owners_, folder_, {reports_, nodes, record_.first_id()}};
  round.awaits_workers = now < *heard_all_at_ || std::ranges::any_of(
                                                     reports_,
                                                     [&](const auto& entry) {
                                                       const Node& node = nodes.at(entry.first);
                                                       return !node.connected && !node.lost &&
                                                              node.open() &&
                                                              !entry.second.held().empty();
                                                     });
  const bool trains = goal == kTrain || goal == kStop;
  if (trains && !record_.has_resumed()) {
    const absl::Status status = PlanResume(job_.gang().number(), record_, round, event_log_);
    if (refusal_.empty()) refusal_ = status.message();
    GiveUpIfUndelivered(round);
  }
  AnnounceResume(round);
  // A gang may have handed in a whole snapshot just before its end.
  const bool is_whole = goal != kDiscard && AdoptIfReady(round);
  if (trains && record_.has_resumed() && !is_whole) PlanInvitation(round);
  if (record_.has_resumed() || !trains) {
    if (goal < kLeave) round.Mirror(record_.newest());
    if (const std::optional<v1::Snapshot> written = storing_.Plan(round)) {
      v1::SnapshotEvent& event = *event_log_.Add(now).mutable_snapshot() = newest_;
      event.set_step(written->step());
      event.set_path(round.PathOf(*written));
    }
    if (storing_.writing() && now > storing_.began() + kSlowStore)
      event_log_.WarnOnce("storing a snapshot is slow, and no new one is taken meanwhile", now);
    OrderDrops(round);
  }
  NoteHolders(round);
  done_ = IsDone(round);
  Publish(round);
}

void SnapshotLedger::PassOnMessages(absl::Time now) {
  const auto pass_on = [&](const auto& message) {
    for (const std::string& warning : message.warnings())
      event_log_.WarnOnce(Clipped(warning, kMessageBytes), now);
  };
  for (const auto& [worker, report] : reports_) pass_on(report);
  for (const auto& [rank, script] : Scripts()) {
    pass_on(*script);
    if (refusal_.empty()) refusal_ = Clipped(script->refusal(), kMessageBytes);
  }
}

void SnapshotLedger::GiveUpIfUndelivered(const SnapshotRound& round) {
  for (const auto& [worker, orders] : round.orders) {
    const v1::SnapshotReport* report = round.ReportOf(worker);
    if (report == nullptr || orders.fetches().empty() ||
        report->fetch_failed() != orders.fetches(0).shards().snapshot().id()) {
      continue;
    }
    undelivered_since_ = std::min(undelivered_since_, round.now);
    if (round.now > undelivered_since_ + kTimeToDeliver && refusal_.empty()) {
      refusal_ = absl::StrCat("node ", round.nodes.at(worker).name,
                              " cannot get the snapshot; the warnings say why");
    }
    return;
  }
  undelivered_since_ = absl::InfiniteFuture();
}

void SnapshotLedger::AnnounceResume(const SnapshotRound& round) {
  if (record_.resumed().id() == 0 || record_.checked()) return;
  const auto scripts = Scripts();
  if (std::ssize(scripts) < world_size() ||
      !std::ranges::all_of(scripts, [](const auto& entry) { return entry.second->training(); })) {
    return;
  }
  record_.set_checked(true);
  v1::ResumedEvent& event = *event_log_.Add(round.now).mutable_resumed();
  event.set_step(record_.resumed().step());
  if (record_.resumed_from_storage()) event.set_path(round.PathOf(record_.resumed()));
  event.set_exact(
      std::ranges::none_of(scripts, [](const auto& entry) { return entry.second->inexact(); }));
}

bool SnapshotLedger::AdoptIfReady(SnapshotRound& round) {
  if (has_last_ || !invitation_) return has_last_;
  const std::optional<v1::Snapshot> whole = round.copies.WholeInMemory(invitation_->id());
  if (!whole || !round.Mirror(*whole)) return whole.has_value();
  has_last_ = invitation_->last();
  if (!has_last_) invitation_.reset();
  *record_.mutable_newest() = *whole;
  record_.set_newest_time(UnixSeconds(round.now));
  event_log_.NoteStep(whole->step());

  newest_.Clear();
  newest_.set_step(whole->step());
  for (const auto& [rank, script] : Scripts()) {
    newest_.set_cost_seconds(std::max(newest_.cost_seconds(), script->cost_seconds()));
    newest_.set_bytes(std::max(newest_.bytes(), script->bytes()));
  }
  NoteHolders(round);
  *event_log_.Add(round.now).mutable_snapshot() = newest_;
  return has_last_;
}

void SnapshotLedger::PlanInvitation(const SnapshotRound& round) {
  const bool last = round.goal == SnapshotGoal::kStop;
  if (invitation_) {
    const auto scripts = Scripts();
    const auto has_missed = [id = invitation_->id()](const auto& entry) {
      return entry.second->missed() == id;
    };
    if (invitation_->last() == last && std::ranges::none_of(scripts, has_missed)) {
      if (scripts.contains(0) && scripts.at(0)->proposal().id() == invitation_->id())
        invitation_->set_boundary(scripts.at(0)->proposal().boundary());
      return;
    }
    invitation_.reset();
  }
  for (const auto& [worker, report] : reports_) {
    const auto is_other = [&](const v1::Shards& shards) {
      const int64_t id = shards.snapshot().id();
      // A last snapshot cannot wait for a slow storage.
      return id != record_.newest().id() && !(last && storing_.IsWriting(id));
    };
    if (round.ReportOf(worker) != nullptr && std::ranges::any_of(report.held(), is_other)) return;
  }
  last_id_ = std::max({absl::ToUnixMillis(round.now), last_id_ + 1, record_.newest().id() + 1});
  v1::Invitation& invitation = invitation_.emplace();
  invitation.set_id(last_id_);
  invitation.set_last(last);
}

void SnapshotLedger::OrderDrops(SnapshotRound& round) const {
  std::set<int64_t> wanted;
  if (round.goal < SnapshotGoal::kLeave) {
    if (!record_.has_resumed()) return;
    wanted.insert({record_.newest().id(), invitation_ ? invitation_->id() : 0});
  } else if (round.goal == SnapshotGoal::kLeave &&
             (!record_.has_newest() || storing_.newest().id() < record_.newest().id())) {
    // What is not stored stays in memory for a while, where the next job may find it.
    return;
  }
  for (const auto& [worker, report] : reports_) {
    for (const v1::Shards& shards : report.held()) {
      const int64_t id = shards.snapshot().id();
      if (!wanted.contains(id) && !storing_.IsWriting(id)) round.orders[worker].add_drop(id);
    }
  }
}

void SnapshotLedger::NoteHolders(const SnapshotRound& round) {
  std::set<std::string> names;
  for (int rank = 0; rank < world_size(); ++rank) {
    for (const WorkerId& holder : round.copies.Holders(record_.newest().id(), rank))
      names.insert(round.nodes.at(holder).name);
  }
  newest_.mutable_nodes()->Assign(names.begin(), names.end());
}

bool SnapshotLedger::IsDone(const SnapshotRound& round) const {
  if (round.goal == SnapshotGoal::kStop) return has_last_;
  const auto is_at_work = [&](const auto& entry) {
    const auto orders = round.orders.find(entry.first);
    const bool has_work = orders != round.orders.end() &&
                          !(orders->second.drop().empty() && orders->second.erase().empty());
    return round.ReportOf(entry.first) != nullptr && (has_work || entry.second.busy());
  };
  const bool is_safe =
      round.goal == SnapshotGoal::kLeave && storing_.newest().id() >= record_.newest().id();
  return (is_safe || !round.awaits_workers) && !storing_.writing() &&
         std::ranges::none_of(reports_, is_at_work);
}

void SnapshotLedger::Publish(SnapshotRound& round) {
  for (const auto& [worker, report] : reports_) round.orders.try_emplace(worker);
  for (const Trainer* trainer : roster_.All()) {
    v1::SnapshotOrders& orders = round.orders[trainer->worker];
    if (record_.has_resumed()) orders.set_resume_from(record_.resumed().id());
    orders.set_list(job_.gang().number());
    if (invitation_) *orders.mutable_invitation() = *invitation_;
  }
  const bool in_transit = std::ranges::any_of(round.orders, [&](const auto& entry) {
    const v1::SnapshotReport* report = round.ReportOf(entry.first);
    return !entry.second.fetches().empty() &&
           (report == nullptr || report->fetch_failed() != record_.newest().id());
  });
  if (storing_.writing() || in_transit || round.goal == SnapshotGoal::kStop) {
    for (const WorkerId& worker : round.SoleHolders(record_.newest()))
      round.orders[worker].set_needed(true);
  }
  for (auto& [worker, orders] : round.orders) {
    orders.set_job(job_.id());
    orders.set_series(series_);
    orders.set_dir(job_.spec().checkpoint().dir());
  }
  const auto is_same = [](const auto& a, const auto& b) {
    return a.first == b.first && Same(a.second, b.second);
  };
  if (std::ranges::equal(orders_, round.orders, is_same)) return;
  orders_ = std::move(round.orders);
  new_orders_ = true;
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
  if (storing_.newest().id() == 0) return;
  summary.set_stored_step(storing_.newest().step());
  summary.set_stored_path(absl::StrCat(folder_, "/", storing_.newest().id()));
}

}  // namespace lockstep::coordinator
