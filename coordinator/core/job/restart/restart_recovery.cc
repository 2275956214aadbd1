#include "coordinator/core/job/restart/restart_recovery.h"

#include <algorithm>
#include <csignal>
#include <tuple>

#include <absl/log/check.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

#include "common/job/assignment.h"
#include "common/job/job_spec.h"
#include "common/job/torchrun_settings.h"

namespace lockstep::coordinator {
namespace {

// When only secondary errors have been heard, the process at fault gets this long to say why.
constexpr absl::Duration kTimeToExplain = absl::Seconds(1);
// The slots that are left wait this long for a lost node's replacement.
constexpr absl::Duration kTimeToHold = absl::Minutes(1);
// Nodes tend to come several at a time, and each start costs the work since the last checkpoint.
constexpr absl::Duration kTimeToSettle = absl::Seconds(1);
constexpr absl::Duration kLeastTimeBetweenStarts = absl::Seconds(1);
// A job that has ended waits this long for a storage that neither finishes nor fails.
constexpr absl::Duration kTimeToStore = absl::Minutes(30);

// These are the stored values of GangRecord.failure_kind, from the likeliest first cause to the
// least likely. A process that had to be stopped may only have logged an exception that it handled.
constexpr int kFailedByItself = 0;
constexpr int kStoppedWithTraceback = 1;
constexpr int kSecondaryError = 2;

// A node that is only known from the database has not had the time to connect.
bool IsDisconnected(const Node& node) { return node.slots > 0 && !node.connected; }

// Returns whether this is what Gloo, NCCL or the store say when a peer has gone.
bool IsSecondaryError(std::string_view error) {
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"gloo/transport", "Connection closed by peer",
                                              "DistBackendError", "DistNetworkError",
                                              "DistStoreError"},
      [&](std::string_view sign) { return absl::StrContains(error, sign); });
}

}  // namespace

bool RestartRecovery::GivesWayTo(const Trainer& caller) {
  // A gang that is already stopping runs its course, and the next one's trainers call again.
  if (spec_.recovery() != "restart") return IsIntact();
  lifecycle_.Fail(caller.Name() + " has a Lockstep Run, which recovers in place; remove " +
                  (spec_.snapshots() ? "--snapshots" : "'recovery: restart'") + " from the job");
  return false;
}

void RestartRecovery::OnProcess(Trainer& trainer, const v1::TrainerProcess& process,
                                absl::Time now) {
  if (const std::string& error = process.end().start_error(); !error.empty()) {
    const std::string cause = absl::StrCat(error, " (on ", trainer.record.node(), ")");
    if (gang_.number() <= 1) return lifecycle_.Fail(cause);
    // The command has started before, so the fault lies with this node.
    node_filter_.Avoid(trainer.worker, now);
    Interrupt(cause);
    StopBroken();
  }
  if (process.master_port() > 0) {
    gang_.set_master_address(process.master_address());
    gang_.set_master_port(process.master_port());
  }
  if (process.listening()) gang_.set_confirmed(true);
  if (process.has_end()) ends_.try_emplace(trainer.id, process.end());
}

void RestartRecovery::OnPermanentFailure(Trainer& /*trainer*/, const std::string& cause,
                                         absl::Time /*now*/) {
  lifecycle_.Fail(cause);
}

void RestartRecovery::OnCancel(int signal) {
  const std::vector<int> handled = HandledSignals(spec_.torchrun());
  StopAfterSnapshot(std::ranges::find(handled, signal) == handled.end() ? SIGTERM : signal);
}

void RestartRecovery::Interrupt(const std::string& reason) {
  if (gang_.interruption().empty()) gang_.set_interruption(reason);
  StopAfterSnapshot(SIGTERM);
}

void RestartRecovery::StopAfterSnapshot(int signal) {
  if (IsIntact() && snapshots_.training()) gang_.set_deferred_signal(signal);
  if (gang_.deferred_signal() == 0) Stop(signal);
}

// With snapshots, the processes that wait for a dead peer have nothing to save.
void RestartRecovery::StopBroken() { Stop(snapshots_.active() ? SIGKILL : SIGTERM); }

void RestartRecovery::Stop(int signal) {
  if (gang_.stop_signal() == 0) gang_.set_stop_signal(signal);
}

bool RestartRecovery::HasFailed() const {
  return gang_.has_failure() || std::ranges::any_of(ends_, [](const auto& entry) {
           return !IsCleanExit(entry.second) && !entry.second.stopped();
         });
}

void RestartRecovery::Advance(const Nodes& nodes, absl::Time now) {
  if (!roster_.empty()) AdvanceGang(nodes, now);
  if (roster_.empty() && lifecycle_.cancelling()) Conclude(v1::JOB_STATE_CANCELLED);
  const SnapshotGoal goal = CurrentGoal();
  snapshots_.Advance(goal, nodes, now);
  if (snapshots_.active()) gang_.set_confirmed(true);
  if (!snapshots_.refusal().empty()) {
    Conclude(v1::JOB_STATE_FAILED, snapshots_.refusal());
    StopBroken();
  }
  if (goal == SnapshotGoal::kStop) {
    if (!stop_deferred_at_) stop_deferred_at_ = now;
    // The other half of the grace is left for handing the snapshot over.
    if (snapshots_.done() || now > *stop_deferred_at_ + GraceOf(spec_) / 2)
      Stop(gang_.deferred_signal());
  }
  if (goal < SnapshotGoal::kLeave) return;
  if (!concluded_at_) concluded_at_ = now;
  if (!snapshots_.done() && now < *concluded_at_ + kTimeToStore) return;
  const v1::FinishedEvent& outcome = gang_.outcome();
  if (outcome.has_error()) return lifecycle_.Fail(outcome.error(), outcome.traceback());
  // The script's last step is not known, only its last snapshot's.
  if (outcome.state() == v1::JOB_STATE_SUCCEEDED) event_log_.NoteStep(0);
  lifecycle_.End(outcome.state());
}

SnapshotGoal RestartRecovery::CurrentGoal() const {
  using enum SnapshotGoal;
  if (!roster_.empty()) {
    if (gang_.stop_signal() != 0 || gang_.has_failure()) return kRestart;
    return gang_.deferred_signal() != 0 ? kStop : kTrain;
  }
  if (!gang_.has_outcome()) return lifecycle_.suspended() ? kRest : kRestart;
  return gang_.outcome().state() == v1::JOB_STATE_SUCCEEDED ? kDiscard : kLeave;
}

void RestartRecovery::Conclude(v1::JobState state, const std::string& error,
                               const std::string& traceback) {
  if (gang_.has_outcome()) return;
  v1::FinishedEvent& outcome = *gang_.mutable_outcome();
  outcome.set_state(state);
  if (state == v1::JOB_STATE_FAILED) outcome.set_error(error);
  outcome.set_traceback(traceback);
}

void RestartRecovery::AdvanceGang(const Nodes& nodes, absl::Time now) {
  AnnounceStart(now);
  if (IsIntact() && LargestFit(gang_.size()) != gang_.size()) Interrupt("the job was scaled");
  if (slots_.empty()) {
    for (const Trainer* trainer : roster_.All())
      slots_.emplace(trainer->worker, trainer->record.slot());
  }
  hold_until_ = now + kTimeToHold;
  const bool failed = HasFailed();
  roster_.EraseIf([&](const Trainer& trainer) { return CheckProcess(trainer, nodes, failed); });
  ends_.clear();
  if (AreKnownDead(nodes)) roster_.Clear();

  if (failed && !failed_at_) failed_at_ = now;
  if (failed_at_ && (gang_.failure_kind() != kSecondaryError || now > *failed_at_ + kTimeToExplain))
    StopBroken();
  if (gang_.stop_signal() != 0)
    roster_.EraseIf([&](const Trainer& trainer) { return !MayStart(trainer); });
  if (roster_.empty()) Judge(now);
}

// A program that turns out to recover in place numbers its own generations, so the announcement
// waits until the command is known to be a script for torchrun.
void RestartRecovery::AnnounceStart(absl::Time now) {
  if (!gang_.confirmed() || gang_.announced() || std::ssize(roster_.trainers()) < gang_.size() ||
      roster_.AnyLive([](const Trainer& trainer) { return trainer.record.pid() == 0; })) {
    return;
  }
  gang_.set_announced(true);
  v1::GenerationEvent& event = *event_log_.Add(now).mutable_generation();
  event.set_generation(gang_.number());
  event.set_reason(gang_.start_reason());
  for (const Trainer* trainer : roster_.All()) *event.add_members() = trainer->AsMember();
}

bool RestartRecovery::CheckProcess(const Trainer& trainer, const Nodes& nodes, bool gang_failed) {
  const auto node = nodes.find(trainer.worker);
  // A node that has been silent for so long has no lease any more.
  const bool dropped = node == nodes.end() || node->second.lost;
  // A broken connection alone is no loss, but it is together with a failure in the gang.
  const bool lost = dropped || (gang_failed && IsDisconnected(node->second));
  const auto end = ends_.find(trainer.id);
  const bool ended = end != ends_.end();
  if (ended && IsCleanExit(end->second) && !end->second.stopped()) return true;
  if (lost || !node->second.open()) {
    Interrupt(absl::StrCat("node ", trainer.record.node(), lost ? " was lost" : " was drained"));
    if (lost || ended) StopBroken();
  } else if (ended && !IsCleanExit(end->second) &&
             (!end->second.stopped() || !end->second.traceback().empty())) {
    ConsiderAsCause(trainer, end->second);
  }
  return dropped || ended;
}

// Waiting for the leases to run out would add seconds to each node's death. So when a worker's
// connection has closed, and its process's peers failed only because theirs closed too, that
// process counts as dead.
bool RestartRecovery::AreKnownDead(const Nodes& nodes) const {
  return gang_.has_failure() && gang_.failure_kind() == kSecondaryError &&
         std::ranges::all_of(roster_.trainers(), [&](const auto& entry) {
           return IsDisconnected(nodes.at(entry.second.worker));
         });
}

// The process at fault is rarely the first to exit, and may even have been stopped on its way out.
void RestartRecovery::ConsiderAsCause(const Trainer& trainer, const v1::ProcessEnd& end) {
  const bool killed = end.signal() == SIGKILL && !end.stopped();
  int kind = end.stopped() ? kStoppedWithTraceback : kFailedByItself;
  if (!killed && IsSecondaryError(end.last_words())) kind = kSecondaryError;
  if (gang_.has_failure() &&
      std::tuple(gang_.failure_kind(), gang_.failure().time()) <= std::tuple(kind, end.time())) {
    return;
  }
  *gang_.mutable_failure() =
      MakeFailure(trainer.DescribeExit(end), trainer.TracebackAt(end), end.time());
  gang_.set_failure_kind(kind);
  gang_.set_failure_by_signal(end.signal() != 0 && !end.stopped());
}

void RestartRecovery::Judge(absl::Time now) {
  if (gang_.stop_signal() == 0 && !gang_.has_failure()) Conclude(v1::JOB_STATE_SUCCEEDED);
  if (lifecycle_.cancelling()) Conclude(v1::JOB_STATE_CANCELLED);
  if (gang_.has_outcome()) return;
  if (!gang_.interruption().empty()) {
    gang_.set_start_reason(gang_.interruption());
    if (!lifecycle_.suspended())
      event_log_.Warn(gang_.interruption() + ", so the group starts again", now);
    return;
  }

  const v1::Failure& failure = gang_.failure();
  gang_.set_start_reason(failure.cause());
  lifecycle_.SetLastFailure(failure);
  const v1::WorkersSpec& workers = spec_.workers();
  // A script that starts from scratch could overwrite hours of results, so it must ask for
  // restarts.
  const bool can_go_on = !gang_.confirmed() || snapshots_.active();
  const int usual = can_go_on && gang_.failure_by_signal() ? kDefaultMaxRestarts : 0;
  const int failures = event_log_.CountFailure();
  if (failures > (workers.has_max_restarts() ? workers.max_restarts() : usual)) {
    const std::string count =
        failures == 1 ? "" : absl::StrCat(" (", failures, " attempts failed)");
    return Conclude(v1::JOB_STATE_FAILED, failure.cause() + count, failure.traceback());
  }
  event_log_.Warn(failure.cause(), now, failure.traceback());
  start_after_ = started_at_ + kLeastTimeBetweenStarts;
}

int RestartRecovery::LargestFit(int slots) const {
  if (!snapshots_.active()) return LargestSize(spec_.workers(), slots);
  return slots >= snapshots_.world_size() ? snapshots_.world_size() : 0;
}

int RestartRecovery::SmallestSize() const {
  if (snapshots_.active()) return snapshots_.world_size();
  const v1::WorkersSpec& workers = spec_.workers();
  int size = workers.min();
  while (size < workers.max() && LargestSize(workers, size) == 0) ++size;
  return size;
}

Demand RestartRecovery::SlotDemand() const {
  const int minimum = SmallestSize();
  if (gang_.has_outcome()) return {.minimum = minimum};
  const int most = snapshots_.active() ? minimum : spec_.workers().max() + spec_.workers().spares();
  // A gang that has lost a process may be finishing. If not, it holds its slots until it restarts.
  return {.minimum = minimum,
          .shortfall = roster_.empty() || lifecycle_.suspended() ? minimum : 0,
          .wanted = std::max(0, most - roster_.Headcount())};
}

bool RestartRecovery::Accepts(const WorkerId& worker, const Node& node, absl::Time now) const {
  // Every gang starts on the kind of device that the first one had.
  return (gang_.number() == 0 || node.device == roster_.device()) &&
         node_filter_.Accepts(worker, node, now);
}

void RestartRecovery::Place(std::vector<Offer> offers, absl::Time now) {
  std::map<WorkerId, int> slots;
  for (const Offer& offer : offers) slots[offer.worker] = static_cast<int>(offer.slots.size());
  for (const Trainer* trainer : roster_.All()) ++slots[trainer->worker];
  int usable = 0;
  for (const auto& [worker, count] : slots) usable += UsableSlots(count, PerNode());
  const int size = LargestFit(usable);

  if (roster_.empty()) {
    if (size > 0 && now >= start_after_ && !gang_.has_outcome())
      Start(size, std::move(offers), now);
    return;
  }
  // A gang that has begun to finish is left alone. So is a command that may yet turn out to recover
  // in place, which would grow without a restart.
  if (size <= gang_.size() || !gang_.confirmed() || !IsIntact() ||
      std::ssize(roster_.trainers()) < gang_.size()) {
    could_grow_since_.reset();
    return;
  }
  if (!could_grow_since_) could_grow_since_ = now;
  if (now >= *could_grow_since_ + kTimeToSettle)
    Interrupt(absl::StrCat("there is room for ", size, " trainers"));
}

void RestartRecovery::Start(int size, std::vector<Offer> offers, absl::Time now) {
  GangRecord next;
  next.set_confirmed(gang_.confirmed());
  next.set_number(gang_.number() + 1);
  next.set_start_reason(gang_.number() == 0 ? "the job started" : gang_.start_reason());
  next.set_size(size);
  int rank = 0;
  for (Offer& offer : offers) {
    const int usable = UsableSlots(static_cast<int>(offer.slots.size()), PerNode());
    offer.slots.resize(std::min(size - rank, usable));
    for (const int slot : offer.slots) {
      TrainerRecord& record = roster_.Add(offer.worker, *offer.node, slot, rank++, now).record;
      record.set_node_rank(next.nodes());
      record.mutable_local_slots()->Assign(offer.slots.begin(), offer.slots.end());
    }
    if (!offer.slots.empty()) next.set_nodes(next.nodes() + 1);
  }
  CHECK_EQ(std::ssize(roster_.trainers()), size) << "a gang starts whole, and beside no other";
  gang_ = std::move(next);
  slots_.clear();
  started_at_ = now;
  failed_at_ = stop_deferred_at_ = could_grow_since_ = std::nullopt;
  snapshots_.OnGangStarted();
}

bool RestartRecovery::CompleteAssignment(const Trainer& trainer, v1::Assignment& assignment) const {
  if (!MayStart(trainer)) return false;
  const TrainerRecord& place = trainer.record;
  auto& environment = *assignment.mutable_environment();
  for (const auto& [name, number] : std::initializer_list<std::pair<const char*, int64_t>>{
           {"RANK", place.rank()},
           {"ROLE_RANK", place.rank()},
           {"WORLD_SIZE", gang_.size()},
           {"ROLE_WORLD_SIZE", gang_.size()},
           {"LOCAL_RANK",
            std::ranges::find(place.local_slots(), place.slot()) - place.local_slots().begin()},
           {"LOCAL_WORLD_SIZE", place.local_slots_size()},
           {"GROUP_RANK", place.node_rank()},
           {"GROUP_WORLD_SIZE", gang_.nodes()}}) {
    environment[name] = absl::StrCat(number);
  }
  if (place.rank() == 0) {
    assignment.set_hosts_store(true);
  } else {
    environment["MASTER_ADDR"] = gang_.master_address();
    environment["MASTER_PORT"] = absl::StrCat(gang_.master_port());
  }
  *assignment.mutable_local_slots() = place.local_slots();
  AddGroupSettings(spec_, gang_.number() - 1, assignment);
  assignment.set_needs_lease(true);
  assignment.set_stop_signal(gang_.stop_signal());
  assignment.set_grace(absl::ToDoubleSeconds(GraceOf(spec_)));
  return true;
}

void RestartRecovery::CompleteWorkerOrders(
    std::map<WorkerId, v1::AttachWorkerResponse>& all) const {
  for (const auto& [worker, orders] : snapshots_.orders()) {
    if (const auto found = all.find(worker); found != all.end())
      *found->second.add_snapshots() = orders;
  }
}

void RestartRecovery::CompleteStatus(v1::JobStatus& status, absl::Time now) const {
  snapshots_.CompleteStatus(status, now);
  status.set_state(roster_.empty() ? v1::JOB_STATE_WAITING : v1::JOB_STATE_RUNNING);
  if (gang_.confirmed()) status.set_generation(gang_.number());
  if (!roster_.empty()) {
    if (gang_.stop_signal() != 0) status.set_waiting_for("its processes to stop");
  } else if (gang_.has_outcome()) {
    status.set_state(v1::JOB_STATE_RUNNING);
    status.set_waiting_for("its snapshots to be stored or removed");
  } else if (now < start_after_) {
    status.set_waiting_for("the pause after a failed trainer");
  } else {
    status.set_waiting_for(absl::StrCat("free slots: it needs ", SmallestSize()));
    if (spec_.workers().has_per_node())
      absl::StrAppend(status.mutable_waiting_for(), ", with ", PerNode(), " on each node");
  }
}

}  // namespace lockstep::coordinator
