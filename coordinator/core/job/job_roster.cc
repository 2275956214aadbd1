// Which processes a job has: placement, silence and failure.

#include <algorithm>
#include <tuple>

#include <absl/strings/str_format.h>

#include "common/job/job_spec.h"
#include "common/net/protocol.h"
#include "coordinator/core/job/job.h"

namespace lockstep::coordinator {
namespace {

constexpr absl::Duration kConnectTimePerMember = absl::Milliseconds(250);
// A worker gets this long to kill an overdue trainer and to report its last words.
constexpr absl::Duration kTimeToKill = absl::Seconds(10);

bool IsCleanExit(const v1::ProcessEnd& end) { return end.exit_code() == 0 && end.signal() == 0; }

// A member that an exception has taken out of its loop is still heard while its exit handlers run.
bool HasLeftLoop(const Trainer& trainer) {
  return trainer.record.member() && trainer.status.phase() == v1::PHASE_BETWEEN_STEPS &&
         !trainer.status.has_holding() && !trainer.vitals.waiting() && trainer.failure.empty();
}

// The first replacement starts at once. Each further one that fails before it has a seat doubles
// the wait.
absl::Duration RestartDelay(int failed_starts) {
  if (failed_starts <= 1) return absl::ZeroDuration();
  return std::min(absl::Milliseconds(250) * (1U << std::min(failed_starts - 2U, 10U)),
                  absl::Seconds(30));
}

}  // namespace

int Job::Headcount() const {
  return static_cast<int>(std::ranges::count_if(
      trainers_, [](const auto& entry) { return !entry.second.lost() && !entry.second.leaving; }));
}

std::optional<BatchSizes> Job::Sizes() const {
  if (record_.spec().micro_batch() > 0) return BatchSizes::Of(record_.spec());
  const v1::Definition& definition = record_.definition();
  // These come from a trainer, and are divided by.
  if (definition.micro_batches() < 1 || definition.global_batch() < definition.micro_batches() ||
      definition.global_batch() > INT32_MAX) {
    return std::nullopt;
  }
  return BatchSizes{definition.global_batch(), definition.micro_batches(), definition.recut()};
}

int Job::Useful(int slots) const {
  const v1::WorkersSpec& workers = record_.spec().workers();
  const std::optional<BatchSizes> sizes = Sizes();
  slots = std::min(slots, workers.max());
  if (!sizes || workers.take_all()) return slots;
  return std::max(sizes->UsefulTrainers(slots), std::min(slots, workers.min()));
}

int Job::Seats() const { return Useful(record_.spec().workers().max()); }

int Job::SeatsToFill() {
  return std::min(Seats(), std::max(static_cast<int>(Members().size()), Useful(Headcount())));
}

void Job::CountSlotsInReach(const Nodes& nodes, absl::Time now) {
  slots_in_reach_ = 0;
  if (const std::optional<BatchSizes> sizes = Sizes(); !sizes || sizes->recut) return;
  for (const auto& [worker, node] : nodes) {
    if (node.ready() && Accepts(worker, node, now)) slots_in_reach_ += node.slots;
  }
  slots_in_reach_ = std::min(slots_in_reach_, record_.spec().workers().max());
}

int Job::Capacity() const { return Seats() + record_.spec().workers().spares(); }

void Job::Take(std::vector<Offer> offers, absl::Time now) {
  if (record_.has_gang()) {
    int rank = 0;
    for (int node_rank = 0; const Offer& offer : gang_.Choose(std::move(offers), now)) {
      for (const int slot : offer.slots) {
        TrainerRecord& record = Place(offer, slot, rank++, now);
        record.set_node_rank(node_rank);
        record.mutable_local_slots()->Assign(offer.slots.begin(), offer.slots.end());
      }
      ++node_rank;
    }
    return;
  }
  int available = 0;
  for (const Offer& offer : offers) available += static_cast<int>(offer.slots.size());
  // A job that has begun keeps what it can get, so that its state survives.
  if ((trainers_.empty() || record_.suspended()) && available < Shortfall()) return;
  int headcount = Headcount();
  const int target =
      WantsOneTrainer() ? 1 : Useful(headcount + available) + record_.spec().workers().spares();
  for (const Offer& offer : offers) {
    for (auto slot = offer.slots.begin(); slot != offer.slots.end() && headcount < target; ++slot) {
      Place(offer, *slot, headcount++, now);
    }
  }
}

TrainerRecord& Job::Place(const Offer& offer, int slot, int rank, absl::Time now) {
  // Where Lockstep can see it, the time counts from when the job trains again.
  if (record_.suspended())
    immune_until_ = now + timeouts_.aging / (record_.gang().confirmed() ? 10 : 1);
  record_.set_suspended(false);
  TrainerRecord record;
  record_.set_trainers_placed(record_.trainers_placed() + 1);
  record_.set_device(offer.node->device);
  record.set_id(absl::StrFormat("%s.%08d", record_.id(), record_.trainers_placed()));
  record.set_worker(offer.worker.str());
  record.set_node(offer.node->name);
  record.set_slot(slot);
  record.set_attempt(record_.attempt());
  record.set_rank(rank);
  return trainers_.try_emplace(TrainerId(record.id()), record, now).first->second.record;
}

void Job::OnProcess(const v1::TrainerProcess& process, absl::Time now) {
  Trainer* trainer = Find(process.trainer());
  if (trainer == nullptr) return;
  trainer->record.set_pid(process.pid());
  const v1::ProcessEnd& end = process.end();
  if (!end.start_error().empty() && !record_.loop_finished()) {
    const std::string cause = absl::StrCat(end.start_error(), " (on ", trainer->record.node(), ")");
    if (record_.gang().number() <= 1) {
      OnPermanentFailure(*trainer, cause, now);
      return;
    }
    // The command has started before, so the fault lies with this node.
    ShunNode(*trainer, now);
    gang_.Excuse(cause);
  }
  if (record_.has_gang()) gang_.OnProcess(*trainer, process);
  if (record_.has_gang() || !process.has_end()) return;

  // A copy, as the trainer is about to be forgotten.
  const std::string traceback = trainer->TracebackAt(end);
  if (!record_.loop_finished()) {
    OnExitInLoop(*trainer, end, traceback, now);
  } else {
    OnExitInEnding(*trainer, end, traceback, now);
  }
}

void Job::OnExitInLoop(Trainer& trainer, const v1::ProcessEnd& end, const std::string& traceback,
                       absl::Time now) {
  if (event_log_.progress().failures() == 0) clean_exits_ = 0;
  // One such exit may be an error that the script has caught. When every member makes one, or a
  // sole member's replacement does too, the script means it and would do so in every attempt.
  if (IsCleanExit(end) && trainer.record.generation() > 0 && !trainer.leaving &&
      ++clean_exits_ >= std::max(2, record_.generation().world_size())) {
    Finish(v1::JOB_STATE_FAILED,
           trainer.DescribeExit(end) +
               "; every trainer has exited within the loop, so use `break` to stop early",
           now, traceback);
    return;
  }
  RemoveFailed(trainer, trainer.DescribeExit(end), now, traceback);
}

void Job::OnTrainerFailure(const v1::ReportFailureRequest& failure, absl::Time now) {
  Trainer* trainer = Find(failure.trainer());
  if (trainer == nullptr) return;
  if (failure.permanent()) {
    OnPermanentFailure(*trainer, Clipped(failure.message(), kMessageBytes), now);
    return;
  }
  if (!trainer->failure.empty()) return;
  trainer->failure = Clipped(failure.message(), kMessageBytes);
  trainer->traceback = Clipped(failure.traceback(), kTracebackBytes);
  if (record_.loop_finished() || record_.has_gang()) return;
  // It is left to exit by itself, so that it can still print what it has to say.
  const std::string cause = trainer->DescribeExit({});
  Unseat(*trainer, cause);
  CountFailure(trainer->record.attempt(), cause, now, std::string(trainer->traceback));
}

void Job::OnPermanentFailure(Trainer& trainer, const std::string& cause, absl::Time now) {
  if (trainer.record.generation() > 0 || std::ranges::none_of(trainers_, [](const auto& entry) {
        return entry.second.record.generation() > 0;
      })) {
    Finish(v1::JOB_STATE_FAILED, cause, now);
  } else {
    // The others got past this, so the fault lies with the newcomer's node.
    RemoveUnfit(trainer, absl::StrCat(trainer.Name(), " cannot join: ", cause), now);
  }
}

void Job::DropSilent(const Nodes& nodes, absl::Time now) {
  // A broken connection alone proves nothing, and neither does a peer's failed collective.
  // Together they are reason enough not to wait for the timeout: a wrong drop only costs a rejoin.
  const bool group_failed = AnyLive([](const Trainer& trainer) {
    return trainer.record.member() && trainer.halted() && !trainer.status.group_error().empty();
  });
  const bool holders_left = HoldersLeft();

  for (auto next = trainers_.begin(); next != trainers_.end();) {
    Trainer& trainer = (next++)->second;
    const auto node = nodes.find(trainer.worker);
    const bool node_lost = node == nodes.end() || node->second.lost;
    if (!trainer.record.attached()) {
      if (node_lost) Remove(trainer, "");
    } else if (trainer.lost_at) {
      // On a live node nothing stands in the way of a replacement, once it has had time to wake.
      // After a partition that takes longer, as each connection has its own back-off.
      const bool node_was_lost = node != nodes.end() && node->second.live_since > *trainer.lost_at;
      const absl::Duration patience = holders_left && !node_was_lost
                                          ? timeouts_.heartbeat
                                          : std::max(timeouts_.heartbeat, timeouts_.holder_grace);
      if (node == nodes.end() || (node_lost && record_.loop_finished())) {
        Remove(trainer, "");
      } else if (!node_lost) {
        const absl::Duration silence =
            node->second.last_heard - std::max(*trainer.lost_at, node->second.live_since);
        if (trainer.exiting() && !node_was_lost) {
          WatchExit(trainer, silence, now);
        } else if (silence > patience) {
          RemoveFailed(trainer, absl::StrCat(trainer.Name(), " is frozen"), now);
        }
        if (finished()) return;
      }
    } else if (now - trainer.last_heard > timeouts_.heartbeat) {
      trainer.lost_at = now;
      Unseat(trainer, absl::StrCat(trainer.Name(), " was silent for ",
                                   absl::FormatDuration(timeouts_.heartbeat)));
    } else if (trainer.disconnected && group_failed && trainer.record.member()) {
      trainer.lost_at = now;
      Unseat(trainer, absl::StrCat(trainer.Name(), " is gone"));
    } else if (!holders_left && HasLeftLoop(trainer) &&
               record_.spec().workers().hang_timeout() > 0) {
      WatchExit(trainer, trainer.vitals.standstill(), now);
      if (finished()) return;
    }
  }
}

// Its end tells why it left, and what it does until then may be an upload of its logs.
void Job::WatchExit(Trainer& trainer, absl::Duration silence, absl::Time now) {
  const absl::Duration grace = GraceOf(record_.spec());
  if (record_.loop_finished() || silence <= grace) return;
  trainer.record.set_overdue(true);
  if (silence > grace + kTimeToKill) RemoveFailed(trainer, trainer.DescribeExit({}), now);
}

// A restore would remove the silent trainers without counting their failures, so a script that
// falls silent in every attempt would start for ever.
bool Job::AwaitSilent(const Nodes& nodes) {
  if (record_.stopping() || !record_.restorer().empty() ||
      AnyLive([&](const Trainer& trainer) { return IsCurrent(trainer); })) {
    return false;
  }
  for (const auto& [id, trainer] : trainers_) {
    const auto node = nodes.find(trainer.worker);
    if (!trainer.lost() || !trainer.failure.empty() || node == nodes.end() || node->second.lost)
      continue;
    starved_ = sourceless_ = true;
    waiting_for_ = trainer.Name() + (trainer.exiting() ? " to exit" : " to come back");
    return true;
  }
  return false;
}

absl::Duration Job::ConnectTimeout(absl::Duration hang_timeout) const {
  const v1::WorkersSpec& workers = record_.spec().workers();
  return workers.has_connect_timeout()
             ? absl::Seconds(workers.connect_timeout())
             : hang_timeout + kConnectTimePerMember * record_.generation().world_size();
}

// A trainer that an exception has taken out of its loop usually exits at once, and names the cause.
// If the program has caught the exception, the others go on without it. Its handler may run on,
// unless they still have to wait, as when they need its slot.
void Job::DropGivenUp(absl::Time now) {
  if (record_.loop_finished()) return;
  const auto others_waited = [&](absl::Duration time) {
    return AnyLive([&](const Trainer& other) {
      return other.record.member() && other.vitals.waiting() && other.vitals.standstill() > time;
    });
  };
  for (Trainer* trainer : Live([](const Trainer& candidate) {
         return candidate.status.gave_up() && candidate.failure.empty();
       })) {
    const std::string cause =
        absl::StrCat(trainer->Name(), " left its loop by an exception, and has not exited");
    if (trainer->record.member()) {
      if (others_waited(timeouts_.heartbeat / 3)) Unseat(*trainer, cause);
    } else if (Members().size() < static_cast<size_t>(record_.spec().workers().min()) &&
               others_waited(2 * timeouts_.heartbeat)) {
      RemoveFailed(*trainer, cause, now);
      return;
    }
  }
}

void Job::DropHung(absl::Time now) {
  if (record_.loop_finished()) return;
  const double limit = record_.spec().workers().hang_timeout();
  const absl::Duration timeout = limit > 0 ? absl::Seconds(limit) : absl::InfiniteDuration();
  const std::vector<Trainer*> members = Members();
  // Without a holder among the members, the job itself waits for those that were dropped.
  const bool someone_waits =
      !HoldersLeft() || std::ranges::any_of(members, [&](const Trainer* member) {
        return member->vitals.waiting() && member->vitals.standstill() > timeout;
      });
  // Before its first seat a trainer holds up nobody, and may take any time to start.
  for (Trainer* trainer :
       Live([](const Trainer& candidate) { return candidate.record.generation() > 0; })) {
    if (HasLeftLoop(*trainer) && !HoldersLeft()) continue;  // WatchExit() bounds that.
    const HangDetector& vitals = trainer->vitals;
    const bool hangs = vitals.waiting() ? vitals.ignoring_halt() > std::max(timeout, timeouts_.halt)
                                        : vitals.Overdue(timeout, someone_waits);
    if (hangs != trainer->hung_at.has_value()) {
      trainer->hung_at = hangs ? std::optional(now) : std::nullopt;
      orders_changed_ = true;
    }
    if (!trainer->hung_at ||
        (vitals.pulse().offers_stacks() && now < *trainer->hung_at + timeouts_.heartbeat)) {
      continue;
    }
    const absl::Duration standstill = absl::Trunc(vitals.standstill(), absl::Milliseconds(100));
    RemoveFailed(*trainer,
                 absl::StrCat(trainer->Name(), " hung for ", absl::FormatDuration(standstill),
                              vitals.in_unmarked_code() ? " (mark slow work with long_task)" : "",
                              " in ", vitals.activity()),
                 now);
    return;
  }

  const auto in_collective = [](const Trainer* member) { return member->vitals.in_collective(); };
  const auto is_stuck = [&](const Trainer* member) {
    const HangDetector& vitals = member->vitals;
    if (vitals.forming()) return vitals.standstill() > ConnectTimeout(timeout);
    return vitals.waiting() && !member->status.awaits_save() &&
           vitals.standstill() > (vitals.in_collective() ? vitals.Allowance(timeout) : timeout);
  };
  if (std::ranges::any_of(members, in_collective) && std::ranges::all_of(members, is_stuck) &&
      record_.generation().halt() != v1::HALT_NOW) {
    record_.mutable_generation()->set_stuck(true);
    Halt(v1::HALT_NOW, "");
  }
}

void Job::ChooseLeavers(const Nodes& nodes) {
  std::vector<Trainer*> live = Live([](const Trainer&) { return true; });
  const auto dispensability = [&](const Trainer* trainer) {
    return std::tuple(!trainer->record.member(), !trainer->holds_state(),
                      trainer->id.str() != record_.restorer());
  };
  if (!std::ranges::is_sorted(live, {}, dispensability))
    std::ranges::stable_sort(live, {}, dispensability);
  const bool holders_left = HoldersLeft();
  std::set<std::string_view> closed;
  for (const auto& [worker, node] : nodes) {
    if (!node.open()) closed.insert(worker.str());
  }
  const auto is_draining = [&](const Trainer& trainer) {
    return closed.contains(trainer.record.worker());
  };
  const auto must_go = [&](const Trainer& trainer) {
    return trainer.record.evicted() || is_draining(trainer);
  };
  const auto draining_members = std::ssize(
      Live([&](const Trainer& trainer) { return trainer.record.member() && must_go(trainer); }));
  if (std::ssize(Members()) > Seats() + draining_members) {
    Halt(v1::HALT_AT_BOUNDARY, absl::StrCat("the job was scaled to ", Seats()));
  }
  if (std::ssize(Members()) < record_.spec().workers().min() &&
      record_.generation().halt() == v1::HALT_UNSPECIFIED) {
    Halt(v1::HALT_AT_BOUNDARY, "workers.min was raised");
  }
  // A command was started before its sizes were known. Later, a job keeps the trainers that a loss
  // leaves it, since their number may well be useful again soon.
  int places = Capacity();
  if (record_.generation().number() == 0 && failed_starts_ == 0 &&
      !record_.spec().command().empty()) {
    places = Useful(static_cast<int>(live.size())) + record_.spec().workers().spares();
  }
  for (Trainer* trainer : live) {
    const bool goes = must_go(*trainer);
    trainer->leaving = goes || places-- <= 0;
    if (!trainer->leaving || record_.ending()) continue;
    if (trainer->record.member()) {
      if (goes)
        Halt(v1::HALT_AT_BOUNDARY, is_draining(*trainer) ? trainer->Name() + " was drained" : "");
    } else if (holders_left || trainer->record.generation() == 0) {
      Remove(*trainer, "");
    }
  }
}

void Job::Unseat(Trainer& trainer, const std::string& reason) {
  evaluations_.Release(trainer.id.str());
  orders_changed_ = true;
  if (trainer.id.str() == ledger_.owner()) ledger_.SetOwner("");
  if (trainer.id.str() == record_.restorer()) {
    record_.clear_restorer();
    // The next restorer may come to another state at the same position.
    trainer.record.set_trusted_from(record_.generation().number() + 1);
    record_.clear_epoch();
  }
  if (!trainer.record.member()) return;
  trainer.record.set_member(false);
  if (!record_.loop_finished()) Halt(v1::HALT_NOW, reason);
}

void Job::Remove(Trainer& trainer, const std::string& reason) {
  Unseat(trainer, reason);
  trainers_.erase(TrainerId(trainer.id));
}

void Job::RemoveFailed(Trainer& trainer, const std::string& cause, absl::Time now,
                       const std::string& traceback) {
  const int64_t attempt = trainer.record.attempt();
  const bool counted = !trainer.failure.empty() && !record_.loop_finished();
  Remove(trainer, cause);
  if (!counted) CountFailure(attempt, cause, now, traceback);
}

void Job::CountFailure(int64_t attempt, const std::string& cause, absl::Time now,
                       const std::string& traceback) {
  // A trainer of an earlier attempt may be failing because the first one did.
  if (attempt == record_.attempt() || event_log_.progress().failures() == 0) {
    v1::Failure& failure = *record_.mutable_last_failure();
    failure.Clear();
    failure.set_cause(cause);
    failure.set_time(UnixSeconds(now));
    if (!traceback.empty()) failure.set_traceback(traceback);
  }
  if (attempt == record_.attempt()) {
    record_.set_attempt(record_.attempt() + 1);
    const int failures = event_log_.CountFailure();
    const v1::WorkersSpec& workers = record_.spec().workers();
    if (failures > (workers.has_max_restarts() ? workers.max_restarts() : kDefaultMaxRestarts)) {
      Finish(v1::JOB_STATE_FAILED,
             failures == 1
                 ? cause
                 : absl::StrCat(cause, " (", failures, " attempts in a row did not get past step ",
                                event_log_.progress().furthest_step(), ")"),
             now, traceback);
      return;
    }
    place_after_ = now + RestartDelay(std::max(++failed_starts_, failures));
  }
  event_log_.Warn(cause, now, traceback);
}

void Job::ShunNode(const Trainer& trainer, absl::Time now) {
  Shun& shun = shunned_[trainer.record.worker()];
  shun.length = std::max(timeouts_.shun, 2 * shun.length);
  shun.until = now + shun.length;
}

void Job::RemoveUnfit(Trainer& trainer, const std::string& cause, absl::Time now) {
  ShunNode(trainer, now);
  RemoveFailed(trainer, cause, now);
}

}  // namespace lockstep::coordinator
