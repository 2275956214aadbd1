// What a job asks of the scheduler, and gives up to it. scheduler.h has the rules.

#include <algorithm>

#include "common/base/status.h"
#include "common/net/protocol.h"
#include "coordinator/core/job/job.h"

namespace lockstep::coordinator {
namespace {

// Beyond any difference in priority.
constexpr int64_t kOldest = 1000;

}  // namespace

bool Job::Competes() const {
  return !finished() && !record_.stopping() && !record_.ending() && !record_.paused();
}

int Job::Least() const {
  if (WantsOneTrainer()) return 1;
  return record_.has_gang() ? gang_.Least() : record_.spec().workers().min();
}

int Job::Shortfall() const {
  if (!Competes()) return 0;
  // A gang that has lost a process may be finishing. If not, it holds its slots until it restarts.
  if (record_.has_gang()) return trainers_.empty() || record_.suspended() ? Least() : 0;
  return std::max(0, Least() - Headcount());
}

int Job::Wanted() const {
  if (!Competes()) return 0;
  return std::max(0, (WantsOneTrainer() ? 1 : Capacity()) - Headcount());
}

bool Job::WantsSlots(absl::Time now) const {
  return now >= place_after_ && Wanted() > 0 && (now >= grow_after_ || Shortfall() > 0);
}

bool Job::Accepts(const WorkerId& worker, const Node& node, absl::Time now) const {
  const v1::JobSpec& spec = record_.spec();
  const bool has_device = !trainers_.empty() || record_.gang().number() > 0 ||
                          (record_.suspended() && !record_.device().empty());
  const std::string& device = has_device ? record_.device() : spec.device();
  if (!device.empty() && device != node.device) return false;
  for (const auto& [name, value] : spec.labels()) {
    const auto label = node.labels.find(name);
    if (label == node.labels.end() || label->second != value) return false;
  }
  if (Seeking() && node.name != ledger_.expected().node()) {
    const auto tried = lacking_.find(worker.str());
    if (keeper_ready_ || (tried != lacking_.end() && now < tried->second + timeouts_.shun))
      return false;
  }
  const auto shunned = shunned_.find(worker.str());
  return shunned == shunned_.end() || now >= shunned->second.until;
}

Slots Job::HeldSlots(absl::Time now) const {
  return record_.has_gang() && Competes() && !record_.suspended() ? gang_.Held(now) : Slots();
}

bool Job::IsVacating(const Trainer& trainer) const {
  return !record_.ending() && !trainer.lost() &&
         (trainer.leaving || trainer.record.evicted() || record_.stopping());
}

absl::Duration Job::Waited(absl::Time now) const {
  return record_.has_waiting_since()
             ? std::max(absl::ZeroDuration(), now - FromUnixSeconds(record_.waiting_since()))
             : absl::ZeroDuration();
}

int Job::Urgency(absl::Time now) const {
  return record_.spec().priority() +
         static_cast<int>(std::min(Waited(now) / timeouts_.aging, kOldest));
}

int Job::Standing(absl::Time now) const {
  return now < aged_until_ ? aged_to_ : record_.spec().priority();
}

std::tuple<bool, double, double> Job::PlaceInQueue(absl::Time now) const {
  // A job that was running a moment ago only replaces what it has lost.
  const bool was_running =
      record_.trainers_placed() > 0 && !record_.suspended() && Waited(now) < timeouts_.aging / 10;
  return {!was_running,
          record_.waiting_since() -
              (record_.spec().priority() * absl::ToDoubleSeconds(timeouts_.aging)),
          record_.submit_time()};
}

bool Job::MayShrink(const Job& other, absl::Time now) const {
  return &other != this && other.Competes() && !other.record_.has_gang() &&
         Urgency(now) > other.Standing(now);
}

bool Job::MaySuspend(const Job& other, absl::Time now) const {
  if (&other == this || !other.Competes() || other.record_.suspended()) return false;
  // Two jobs that each have a part of what they need must not wait for each other.
  if (other.record_.has_waiting_since()) {
    const auto place = other.PlaceInQueue(now);
    return std::get<bool>(place) && (PlaceInQueue(now) < place || other.obstacle_.lasting);
  }
  return record_.spec().priority() > other.Standing(now) && now >= other.immune_until_;
}

void Job::NoteWait(absl::Time now) {
  if (Shortfall() > 0) {
    if (!record_.has_waiting_since()) record_.set_waiting_since(UnixSeconds(now));
    return;
  }
  if (Urgency(now) > Standing(now)) {
    aged_to_ = Urgency(now);
    aged_until_ = now + timeouts_.aging;
  }
  record_.clear_waiting_since();
  obstacle_ = {};
}

void Job::Announce(const char* action, const std::string& reason, absl::Time now) {
  v1::SchedulingEvent& event = *event_log_.Add(now).mutable_scheduling();
  event.set_action(action);
  event.set_reason(reason);
}

void Job::Shrink(const std::vector<TrainerId>& trainers, const Job& winner, absl::Time now) {
  const std::string reason = absl::StrCat("job ", winner.record().spec().name(), " takes ",
                                          trainers.size(), " of its slots");
  Announce("shrunk", reason, now);
  grow_after_ = now + timeouts_.aging / 60;
  for (const TrainerId& id : trainers) {
    Trainer& trainer = trainers_.at(id);
    trainer.record.set_evicted(true);
    trainer.leaving = true;
    if (trainer.record.member()) Halt(v1::HALT_AT_BOUNDARY, reason);
  }
}

void Job::Suspend(const Job& winner, absl::Time now) {
  const std::string reason =
      absl::StrCat("job ", winner.record().spec().name(), " takes its slots");
  Announce("suspended", reason, now);
  Vacate(reason);
}

void Job::Vacate(const std::string& reason) {
  record_.set_suspended(true);
  if (trainers_.empty()) return;
  for (auto& [id, trainer] : trainers_) {
    trainer.record.set_evicted(true);
    trainer.leaving = true;
  }
  if (record_.has_gang()) {
    gang_.Excuse(reason);
  } else if (!record_.ending()) {
    Halt(v1::HALT_AT_BOUNDARY, reason);
  }
}

absl::Status Job::CheckUnfinished() const {
  return finished()
             ? absl::FailedPreconditionError(absl::StrCat("job ", record_.id(), " has ended"))
             : absl::OkStatus();
}

absl::Status Job::Pause(absl::Time now) {
  RETURN_IF_ERROR(CheckUnfinished());
  if (record_.paused()) return absl::OkStatus();
  record_.set_paused(true);
  Announce("paused", "on request", now);
  Vacate("the job was paused");
  return absl::OkStatus();
}

absl::Status Job::Resume(absl::Time now) {
  RETURN_IF_ERROR(CheckUnfinished());
  if (record_.paused()) Announce("resumed", "on request", now);
  record_.set_paused(false);
  return absl::OkStatus();
}

}  // namespace lockstep::coordinator
