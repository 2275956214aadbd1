// Going back to a checkpoint, on a node that has it; and turning to another trainer when one cannot
// reach the folder.
//
// The nodes need not share a local checkpoint folder. So a restorer on another node than the one
// that wrote the checkpoint, its *keeper*, is told what to expect. If it lacks that, the job wants
// nothing but one trainer on the keeper. While the keeper is away it tries other nodes in turn,
// since a disk may come back under another name.

#include <algorithm>

#include <absl/strings/match.h>

#include "coordinator/core/job/job.h"
#include "coordinator/core/job/seating.h"

namespace lockstep::coordinator {
namespace {

bool IsNewer(const v1::Sighting& one, const v1::Sighting& other) {
  return std::pair(one.run(), one.step()) > std::pair(other.run(), other.step());
}

}  // namespace

void Job::Inherit(const LedgerRecord& earlier) {
  LedgerRecord& ledger = *record_.mutable_ledger();
  if (record_.fresh()) {
    ledger.mutable_first_seen()->set_run(earlier.run());
  } else {
    *ledger.mutable_inherited() = *earlier.kept().rbegin();
  }
}

void Job::Restore(absl::Time now) {
  if (record_.stopping()) {
    Finish(v1::JOB_STATE_CANCELLED, "", now);
    return;
  }
  // The checkpoint may be of an earlier epoch than any that has begun its loop is in. And a state
  // that came back after the restore would belong to a history that the job has left.
  record_.clear_epoch();
  for (auto next = trainers_.begin(); next != trainers_.end();) {
    Trainer& trainer = (next++)->second;
    if (trainer.record.generation() > 0 || trainer.status.has_epoch() ||
        trainer.status.has_restored() || (keeper_ready_ && Seeking())) {
      Remove(trainer, "");
    }
  }
  const std::string& keeper = ledger_.expected().node();
  std::vector<Trainer*> starting = Live([&](const Trainer& trainer) {
    return trainer.status.phase() == v1::PHASE_STARTING && IsCompatible(trainer, record_);
  });
  const auto on_keeper = [&](const Trainer* trainer) { return trainer->record.node() == keeper; };
  std::ranges::stable_partition(starting, on_keeper);
  if (lacking_.empty()) {
    std::ranges::stable_partition(starting, [&](const Trainer* trainer) {
      return !ledger_.HadRestoreError(trainer->record.node());
    });
  }
  if (!starting.empty() && (lacking_.empty() || Seeking() || on_keeper(starting[0]))) {
    record_.set_restorer(starting[0]->id.str());
    waiting_for_ = absl::StrCat(starting[0]->Name(), " to restore the state");
  } else if (Headcount() > 0) {
    waiting_for_ = "its trainers to start";
  } else if (now < place_after_) {
    waiting_for_ = "the pause after a failed trainer";
  } else {
    waiting_for_ = absl::StrCat("free slots: workers.min is ", record_.spec().workers().min());
  }
}

// Returns whether a restore is under way, which holds up everything else.
bool Job::AwaitRestorer(absl::Time now) {
  Trainer* restorer = Find(record_.restorer());
  if (restorer == nullptr) return false;
  const v1::TrainerStatus& status = restorer->status;
  if (!record_.has_epoch() && status.has_restored()) {
    const auto& found = status.restored().checkpoints();
    ledger_.Adopt(status.restored(), restorer->record.node(), now);
    if (record_.generation().number() == 0)
      *record_.mutable_ledger()->mutable_first_seen() = status.sees();
    lacking_.clear();
    ContinueFrom(found.empty() ? v1::Position() : found.rbegin()->position(), now);
    record_.set_epoch(status.restored().epoch());
    last_call_ends_ = now + timeouts_.last_call;
  }
  if (status.has_restored() && (restorer->halted() || status.phase() == v1::PHASE_AT_END)) {
    return false;
  }
  if (record_.stopping()) {
    Finish(v1::JOB_STATE_CANCELLED, "", now);
  } else if (status.has_epoch() && !status.has_restored()) {
    Remove(*restorer, "");  // It had entered the loop on older orders.
  } else if (!status.has_restored() && !status.lacks().empty() &&
             status.lacks() == ledger_.expected().folder()) {
    starved_ = true;
    OnLacking(*restorer, now);
  } else {
    starved_ = true;
    waiting_for_ = absl::StrCat(restorer->Name(), " to restore the state",
                                status.restore_error().empty() ? "" : ": ",
                                Clipped(status.restore_error(), kMessageBytes));
    if (!status.restore_error().empty()) OnRestoreError(*restorer, now);
  }
  return true;
}

// The restorer keeps trying by itself. If that goes on, a node that has not failed gets its turn.
void Job::OnRestoreError(Trainer& restorer, absl::Time now) {
  const std::string& node = restorer.record.node();
  if (!ledger_.HadRestoreError(node)) {
    event_log_.Warn(absl::StrCat(restorer.Name(), " cannot restore the state, and will try again: ",
                                 Clipped(restorer.status.restore_error(), kMessageBytes)),
                    now);
  }
  if (now < ledger_.NoteRestoreError(node, now) + timeouts_.holder_grace || !lacking_.empty())
    return;
  if (AnyLive([&](const Trainer& trainer) {
        return trainer.status.phase() == v1::PHASE_STARTING && IsCompatible(trainer, record_) &&
               !ledger_.HadRestoreError(trainer.record.node());
      })) {
    Remove(restorer, "");
  }
}

void Job::ReplaceFailingOwner() {
  const Trainer* owner = Find(ledger_.owner());
  if (!ledger_.TakeFailure() || owner == nullptr) return;
  const bool stands = owner->halted() || owner->status.phase() == v1::PHASE_AT_END;
  ledger_.HandOver(Live([&](const Trainer& trainer) {
    return &trainer != owner && trainer.record.member() && IsCurrent(trainer) &&
           (!stands || HoldsSameState(trainer, *owner));
  }));
}

void Job::OnLacking(Trainer& restorer, absl::Time now) {
  const v1::CheckpointRef& expected = ledger_.expected();
  const std::string absence =
      absl::StrCat("the checkpoint ", ledger_.PathOf(expected), " is on node ", expected.node(),
                   ", and not on ", restorer.record.node());
  // Whether the keeper is there is only known from the next round on.
  if (lacking_.empty()) {
    lacking_[restorer.record.worker()] = now;
    return;
  }
  lacking_[restorer.record.worker()] = now;
  if (keeper_ready_ || !record_.ledger().has_inherited()) {
    WarnOnce(absence + "; the nodes do not share that folder", now);
    Remove(restorer, "");
  } else if (restorer.status.sees().folder().empty()) {
    Fail(absence + "; bring that node back, or pass --fresh to start over", now);
  } else {
    event_log_.Warn(absence + ", so the job goes on from what is there", now);
    record_.mutable_ledger()->clear_inherited();
    lacking_.clear();
  }
}

bool Job::Seeking() const {
  return !lacking_.empty() && !AnyLive([&](const Trainer& trainer) {
    return trainer.record.node() == ledger_.expected().node();
  });
}

// A coordinator that knows nothing of the folder learns of a keeper from the trainers that start.
bool Job::SeekNewerCheckpoint(absl::Time now) {
  if (record_.generation().number() > 0 || record_.fresh() || record_.restorer().empty())
    return false;
  const std::vector<Trainer*> seers = Live([&](const Trainer& trainer) {
    return IsNewer(trainer.status.sees(), record_.ledger().first_seen()) &&
           IsFolderName(trainer.status.sees().folder());
  });
  if (seers.empty()) return false;
  const Trainer& seer = **std::ranges::max_element(seers, [](const Trainer* a, const Trainer* b) {
    return IsNewer(b->status.sees(), a->status.sees());
  });
  v1::CheckpointRef seen;
  seen.set_folder(seer.status.sees().folder());
  seen.set_node(seer.record.node());
  seen.mutable_position()->set_step(seer.status.sees().step());
  event_log_.Warn(absl::StrCat("only node ", seen.node(), " has the checkpoint ",
                               ledger_.PathOf(seen), ", so the job starts again from there"),
                  now);
  ledger_.StartOver(seen);
  lacking_[Find(record_.restorer())->record.worker()] = now;
  for (Trainer* trainer : Live([](const Trainer&) { return true; })) Remove(*trainer, "");
  return true;
}

void Job::WarnOfUnseenCheckpoint(const Trainer& trainer, absl::Time now) {
  const v1::Sighting& sees = trainer.status.sees();
  if (record_.generation().number() == 0 || record_.fresh() || !record_.ledger().has_first_seen() ||
      !IsNewer(sees, record_.ledger().first_seen()) ||
      absl::StrContains(sees.folder(), record_.id())) {
    return;
  }
  WarnOnce(absl::StrCat("node ", trainer.record.node(), " has a checkpoint of step ", sees.step(),
                        " in ", record_.spec().checkpoint().dir(),
                        " that the job did not start from; the nodes do not share that folder"),
           now);
}

}  // namespace lockstep::coordinator
