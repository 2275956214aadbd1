#include "coordinator/core/job/in_place/restore.h"

#include <algorithm>
#include <utility>

#include <absl/log/check.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

#include "common/base/text.h"
#include "coordinator/core/job/in_place/exchange_version.h"

namespace lockstep::coordinator {
namespace {

// Orders the checkpoints that trainers have found on their nodes from old to new.
std::pair<int64_t, int64_t> Recency(const v1::Sighting& found) {
  return {found.run(), found.step()};
}

bool CanRestore(const Trainer& trainer, int exchange_version) {
  return trainer.status.phase() == v1::PHASE_STARTING && IsCompatible(trainer, exchange_version);
}

}  // namespace

void Restore::CheckNodes(const Nodes& nodes) {
  checkpoint_node_ready_ =
      folder_is_local() && std::ranges::any_of(nodes, [&](const auto& entry) {
        return entry.second.name == ledger_.expected().node() && entry.second.ready();
      });
}

bool Restore::NeedsCheckpointNode() const {
  return folder_is_local() &&
         !roster_.AnyLive([&](const Trainer& trainer) { return IsOnCheckpointNode(trainer); });
}

bool Restore::Accepts(const WorkerId& worker, const Node& node, absl::Time now) const {
  if (!NeedsCheckpointNode() || node.name == ledger_.expected().node()) return true;
  const auto tried = lacking_.find(worker);
  return !checkpoint_node_ready_ &&
         (tried == lacking_.end() || now >= tried->second + timeouts_.node_backoff);
}

const Trainer* Restore::Begin(int exchange_version) {
  // The checkpoint may be of an earlier epoch than a trainer that has begun its loop is in. And a
  // state that came back after the restore would belong to a history that the job has left.
  membership_.ForgetEpoch();
  for (Trainer* trainer : roster_.All()) {
    if (trainer->record.generation() > 0 || trainer->status.has_epoch() ||
        trainer->status.has_restored() || (checkpoint_node_ready_ && NeedsCheckpointNode())) {
      membership_.Remove(*trainer);
    }
  }
  CHECK(roster_.Members().empty()) << "no member may train beside a restore";

  const std::vector<Trainer*> candidates =
      roster_.Live([&](const Trainer& trainer) { return CanRestore(trainer, exchange_version); });
  if (candidates.empty()) return nullptr;
  const Trainer* best = *std::ranges::min_element(candidates, {}, [&](const Trainer* trainer) {
    return std::pair(!folder_is_local() && HadError(*trainer), !IsOnCheckpointNode(*trainer));
  });
  // A trainer that is still starting on the checkpoint's node is worth the wait.
  if (folder_is_local() && !NeedsCheckpointNode() && !IsOnCheckpointNode(*best)) return nullptr;
  membership_.SetRestorer(*best);
  return best;
}

bool Restore::AwaitRestorer(int exchange_version, Holdup& holdup, absl::Time now) {
  Trainer* restorer = roster_.Find(membership_.restorer());
  if (restorer == nullptr) return false;
  const v1::TrainerStatus& status = restorer->status;
  // A trainer of the first release, which sends no digest, would pass over these keys.
  if (status.has_restored() && !status.has_digest() &&
      (!spec_.resume_from().empty() || !spec_.init_skip().empty())) {
    lifecycle_.Fail(restorer->Name() +
                    " is of the first release, and knows neither resume_from nor init_skip; "
                    "upgrade the Lockstep that the job's program uses");
    return true;
  }
  if (status.has_restored() && !membership_.epoch()) OnRestored(*restorer, now);
  if (status.has_restored() && restorer->at_rest()) {
    ledger_.AdoptChanges(status.restored(), now);
    return false;
  }

  if (lifecycle_.cancelling()) {
    lifecycle_.End(v1::JOB_STATE_CANCELLED);
  } else if (status.has_epoch() && !status.has_restored()) {
    membership_.Remove(*restorer);  // The trainer had entered its loop on older orders.
  } else if (!status.has_restored() && !status.lacks().empty() &&
             status.lacks() == ledger_.expected().folder()) {
    holdup.cannot_train = true;
    OnLacking(*restorer, now);
  } else {
    holdup.cannot_train = true;
    holdup.waiting_for = absl::StrCat(restorer->Name(), " to restore the state",
                                      status.restore_error().empty() ? "" : ": ",
                                      Clipped(status.restore_error(), kMessageBytes));
    if (!status.restore_error().empty()) OnError(*restorer, exchange_version, now);
  }
  return true;
}

void Restore::OnRestored(const Trainer& restorer, absl::Time now) {
  const v1::Restored& restored = restorer.status.restored();
  ledger_.Adopt(restored, restorer.record.node(), now);
  if (membership_.generation().number() == 0) ledger_.SetFirstSeen(restorer.status.sees());
  lacking_.clear();
  errors_.clear();
  const auto& found = restored.checkpoints();
  membership_.ContinueFrom(
      found.empty() ? restored.source().position() : found.rbegin()->position(), restored.epoch(),
      now);
  last_call_ends_ = now + timeouts_.last_call;
}

// The restorer keeps trying by itself. If that goes on, a node that has not failed gets its turn.
void Restore::OnError(Trainer& restorer, int exchange_version, absl::Time now) {
  const auto [since, is_new] = errors_.try_emplace(restorer.record.node(), now);
  if (is_new) {
    event_log_.Warn(absl::StrCat(restorer.Name(), " cannot restore the state, and will try again: ",
                                 Clipped(restorer.status.restore_error(), kMessageBytes)),
                    now);
  }
  if (now < since->second + timeouts_.holder_grace || folder_is_local()) return;
  if (roster_.AnyLive([&](const Trainer& trainer) {
        return CanRestore(trainer, exchange_version) && !HadError(trainer);
      })) {
    membership_.Remove(restorer);
  }
}

void Restore::OnLacking(Trainer& restorer, absl::Time now) {
  const bool is_first = lacking_.empty();
  lacking_[restorer.worker] = now;
  // Whether the checkpoint's node is there is only known from the next round on.
  if (is_first) return;
  const v1::CheckpointRef& expected = ledger_.expected();
  const std::string absence =
      absl::StrCat("the checkpoint ", ledger_.PathOf(expected), " is on node ", expected.node(),
                   ", and not on ", restorer.record.node());
  if (checkpoint_node_ready_ || !ledger_.has_inherited()) {
    event_log_.WarnOnce(absence + "; the nodes do not share that folder", now);
    membership_.Remove(restorer);
  } else if (restorer.status.sees().folder().empty()) {
    lifecycle_.Fail(absence + "; bring that node back, or pass --fresh to start over");
  } else {
    event_log_.Warn(absence + ", so the job goes on from what is there", now);
    ledger_.ForgetInherited();
    lacking_.clear();
  }
}

bool Restore::StartOverIfNewerCheckpoint(absl::Time now) {
  if (membership_.generation().number() > 0 || fresh_ || membership_.restorer().empty())
    return false;
  const std::vector<Trainer*> finders = roster_.Live([&](const Trainer& trainer) {
    return Recency(trainer.status.sees()) > Recency(ledger_.first_seen()) &&
           IsFolderName(trainer.status.sees().folder());
  });
  if (finders.empty()) return false;
  const Trainer& finder = **std::ranges::max_element(
      finders, {}, [](const Trainer* trainer) { return Recency(trainer->status.sees()); });
  v1::CheckpointRef newest;
  newest.set_folder(finder.status.sees().folder());
  newest.set_node(finder.record.node());
  newest.mutable_position()->set_step(finder.status.sees().step());
  event_log_.Warn(absl::StrCat("only node ", newest.node(), " has the checkpoint ",
                               ledger_.PathOf(newest), ", so the job starts again from there"),
                  now);
  ledger_.StartOver(newest);
  lacking_[roster_.at(membership_.restorer()).worker] = now;
  for (Trainer* trainer : roster_.Live()) membership_.Remove(*trainer);
  return true;
}

void Restore::WarnOfNewerCheckpoint(const Trainer& trainer, absl::Time now) {
  const v1::Sighting& found = trainer.status.sees();
  if (membership_.generation().number() == 0 || fresh_ || !ledger_.has_first_seen() ||
      Recency(found) <= Recency(ledger_.first_seen()) ||
      absl::StrContains(found.folder(), job_.str())) {
    return;
  }
  event_log_.WarnOnce(
      absl::StrCat("node ", trainer.record.node(), " has a checkpoint of step ", found.step(),
                   " in ", spec_.checkpoint().dir(),
                   " that the job did not start from; the nodes do not share that folder"),
      now);
}

}  // namespace lockstep::coordinator
