#include "coordinator/core/job/in_place/checkpoint_ledger.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include <absl/algorithm/container.h>
#include <absl/log/check.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

#include "common/base/hash.h"
#include "common/base/messages.h"
#include "common/base/text.h"
#include "common/job/changes.h"
#include "common/net/protocol.h"
#include "common/os/files.h"
#include "coordinator/core/job/arguments.h"

namespace lockstep::coordinator {
namespace {

constexpr absl::Duration kFirstRetryDelay = absl::Milliseconds(250);
constexpr absl::Duration kLongestRetryDelay = absl::Seconds(10);
// The owner is also the job's leader, so it changes only after this many more failures than another
// trainer has had, or after one stall.
constexpr int kFailuresToHandOver = 3;

}  // namespace

bool IsFolderName(std::string_view name) {
  constexpr size_t kLongest = 255;
  return name.size() <= kLongest && IsInnerPath(name) && name.find('/') == std::string_view::npos;
}

void InheritCheckpoints(const LedgerRecord& earlier, JobRecord& new_job) {
  LedgerRecord& ledger = *new_job.mutable_ledger();
  if (new_job.fresh()) {
    ledger.mutable_first_seen()->set_run(earlier.run());
  } else {
    *ledger.mutable_inherited() = *earlier.kept().rbegin();
  }
}

void CheckpointLedger::SetOwner(const TrainerId& trainer) {
  if (trainer == owner()) return;
  if (!record_.lease().empty()) Retire(lease());
  record_.clear_lease();
  record_.set_owner(trainer.str());
}

void CheckpointLedger::OnOwnerStatus(const v1::CheckpointStatus& status, const std::string& node,
                                     absl::Time now) {
  if (!record_.lease().empty() && status.written().lease() == record_.lease()) {
    if (status.write_error().empty() && !IsFolderName(status.written().folder())) {
      Abandon(lease(), "its name leads out of the checkpoint folder", now);
    } else if (status.write_error().empty()) {
      CHECK(!record_.has_unmarked()) << "no lease is granted before the last checkpoint is marked";
      *record_.mutable_unmarked() = status.written();
      record_.mutable_unmarked()->set_node(node);
      *record_.mutable_saved() = status.written().position();
      if (status.written().position().closed()) record_.set_final_lease(record_.lease());
    } else {
      Abandon(lease(), status.write_error(), now);
      CountFailedSave(node, status.stalled());
    }
    record_.clear_lease();
  }

  if (record_.has_unmarked() && status.marked() == record_.unmarked().folder()) {
    if (status.mark_error().empty()) {
      Announce(record_.unmarked(), now);
      *record_.add_kept() = record_.unmarked();
      RetireOld();
      error_.clear();
      failures_by_trainer_.erase(owner());
      failures_by_node_.erase(node);
      retry_delay_ = absl::ZeroDuration();
    } else {
      Abandon(LeaseId(record_.unmarked().lease()), status.mark_error(), now);
      CountFailedSave(node, status.stalled());
      record_.clear_saved();
    }
    record_.clear_unmarked();
  }

  EraseIf(*record_.mutable_retired(),
          [&](const std::string& lease) { return absl::c_linear_search(status.pruned(), lease); });

  if (record_.lease().empty() && !record_.has_unmarked() && now >= retry_at_) {
    record_.set_leases_granted(record_.leases_granted() + 1);
    record_.set_lease(absl::StrCat(job_, ".", record_.leases_granted()));
  }
}

void CheckpointLedger::CountFailedSave(const std::string& node, bool stalled) {
  const int weight = stalled ? kFailuresToHandOver : 1;
  failures_by_trainer_[owner()] += weight;
  failures_by_node_[node] += weight;
  failed_ = true;
}

void CheckpointLedger::HandOver(std::span<Trainer* const> candidates) {
  const auto count = [](const auto& failures, const auto& key) {
    const auto found = failures.find(key);
    return found == failures.end() ? 0 : found->second;
  };
  const auto best = std::ranges::min_element(candidates, {}, [&](const Trainer* trainer) {
    return std::pair(count(failures_by_node_, trainer->record.node()),
                     count(failures_by_trainer_, trainer->id));
  });
  if (best != candidates.end() &&
      count(failures_by_trainer_, owner()) >=
          count(failures_by_trainer_, (*best)->id) + kFailuresToHandOver) {
    SetOwner((*best)->id);
  }
}

v1::Provenance CheckpointLedger::Provenance() const {
  v1::Provenance provenance;
  provenance.set_job(job_.str());
  provenance.set_start_time(record_.start_time());
  provenance.set_total_steps(total_steps());
  v1::JobSpec environment;
  *environment.mutable_env() = spec_.env();
  provenance.set_env_hash(Hasher().Add(SortedBytes(environment)).Hex());
  provenance.set_init_from(spec_.resume_from().empty() ? spec_.init_from() : spec_.resume_from());
  return provenance;
}

void CheckpointLedger::AddToFingerprint(
    google::protobuf::Map<std::string, std::string>& fingerprint) const {
  fingerprint["name"] = spec_.name();
  if (!spec_.command().empty())
    fingerprint["command"] = absl::StrCat("[", absl::StrJoin(spec_.command(), ", "), "]");
}

// A storage that is slow holds up no step, so it gets more time than a trainer.
int64_t CheckpointLedger::StallTimeoutMs() const {
  return absl::ToInt64Milliseconds(2 * absl::Seconds(spec_.workers().hang_timeout()));
}

v1::CheckpointOrders CheckpointLedger::Orders(const std::optional<v1::Position>& save_at) const {
  v1::CheckpointOrders orders;
  orders.set_dir(spec_.checkpoint().dir());
  orders.set_run(record_.run());
  orders.set_every_steps(spec_.checkpoint().every_steps());
  orders.set_lease(record_.lease());
  orders.set_save_now(save_at && !HasCommitted(*save_at));
  orders.set_mark(record_.unmarked().folder());
  *orders.mutable_prune() = record_.retired();
  *orders.mutable_provenance() = Provenance();
  orders.set_stall_timeout_ms(StallTimeoutMs());
  orders.set_shuffle_version(record_.shuffle_version());
  if (record_.has_origin()) *orders.mutable_origin() = record_.origin();
  *orders.mutable_changes() = record_.changes();
  AddToFingerprint(*orders.mutable_facts());
  return orders;
}

const v1::CheckpointRef& CheckpointLedger::expected() const {
  if (record_.has_unmarked()) return record_.unmarked();
  return record_.kept().empty() ? record_.inherited() : *newest();
}

void CheckpointLedger::StartOver(const v1::CheckpointRef& newer) {
  record_.clear_run();
  record_.clear_kept();
  record_.clear_saved();
  *record_.mutable_inherited() = newer;
}

v1::Restore CheckpointLedger::RestoreOrder(const std::string& node) const {
  v1::Restore restore;
  restore.set_runs_elsewhere(record_.first_seen().run());
  restore.set_init_from(spec_.init_from());
  *restore.mutable_init_skip() = spec_.init_skip();
  restore.set_resume_from(spec_.resume_from());
  restore.set_allow_changes(spec_.allow_changes());
  if (!IsS3(spec_.checkpoint().dir()) && !expected().node().empty() && expected().node() != node) {
    restore.set_expected(expected().folder());
  }
  restore.set_dir(spec_.checkpoint().dir());
  restore.set_run(record_.run());
  restore.set_fresh(fresh_);
  *restore.mutable_provenance() = Provenance();
  restore.set_stall_timeout_ms(StallTimeoutMs());
  restore.set_shuffle_version(record_.shuffle_version());
  restore.set_final_lease(record_.final_lease());
  *restore.mutable_committed() = record_.kept();
  if (record_.has_unmarked()) *restore.add_committed() = record_.unmarked();
  AddToFingerprint(*restore.mutable_facts());
  return restore;
}

void CheckpointLedger::Adopt(const v1::Restored& restored, const std::string& node,
                             absl::Time now) {
  for (const std::string& warning : restored.warnings())
    event_log_.Warn(Clipped(warning, kMessageBytes), now);
  record_.clear_inherited();
  if (record_.run() == 0) record_.set_start_time(UnixSeconds(now));
  record_.set_run(restored.run());
  record_.set_shuffle_version(restored.shuffle_version());
  record_.clear_origin();
  if (restored.has_origin()) *record_.mutable_origin() = restored.origin();
  record_.set_total_steps(restored.total_steps());
  record_.clear_changes();
  AppendChanges(restored.earlier_changes(), *record_.mutable_changes());
  record_.clear_kept();
  record_.clear_saved();
  if (!restored.checkpoints().empty()) {
    const v1::CheckpointRef& read = *restored.checkpoints().rbegin();
    for (const v1::CheckpointRef& found : restored.checkpoints()) {
      // The checkpoint that was read may be retired and not yet pruned, if all newer ones are
      // damaged.
      if (&found == &read || !found.tags().empty()) {
        EraseIf(*record_.mutable_retired(),
                [&](const std::string& lease) { return lease == found.lease(); });
      }
      // A database from a backup knows nothing of the leases that were used since.
      std::string_view lease = found.lease();
      if (uint32_t number = 0;
          absl::ConsumePrefix(&lease, job_.str() + ".") && absl::SimpleAtoi(lease, &number)) {
        record_.set_leases_granted(std::max<int64_t>(record_.leases_granted(), number));
      }
      if (absl::c_linear_search(record_.retired(), found.lease()) || !IsFolderName(found.folder()))
        continue;
      (*record_.add_kept() = found).set_node(node);
    }
    *record_.mutable_saved() = read.position();
    if (read.lease() == record_.unmarked().lease()) Announce(read, now);
    AnnounceResume(read.position().step(), PathOf(read), now);
  } else if (restored.has_source()) {
    AnnounceResume(restored.source().position().step(), restored.source().folder(), now);
  }
  record_.clear_unmarked();
}

void CheckpointLedger::AnnounceResume(int64_t step, const std::string& path, absl::Time now) {
  v1::ResumedEvent& resumed = *event_log_.Add(now).mutable_resumed();
  resumed.set_step(step);
  resumed.set_path(path);
}

void CheckpointLedger::AdoptChanges(const v1::Restored& restored, absl::Time now) {
  if (restored.changes().empty()) return;
  Changes all;
  AppendChanges(restored.earlier_changes(), all);
  AppendChanges(restored.changes(), all);
  if (std::ranges::equal(all, record_.changes(), Same)) return;
  *record_.mutable_changes() = std::move(all);
  v1::ChangedEvent& changed = *event_log_.Add(now).mutable_changed();
  changed.set_step(restored.changes(0).step());
  AppendChanges(restored.changes(), *changed.mutable_changes());
  for (v1::Change& change : *changed.mutable_changes()) {
    if (change.name() != "command") continue;
    // A fingerprint has the command as a list, such as "[python, train.py]".
    for (std::string* command : {change.mutable_before(), change.mutable_after()}) {
      const std::string_view words = absl::StripSuffix(absl::StripPrefix(*command, "["), "]");
      *command = HideSecrets(absl::StrReplaceAll(words, {{", ", " "}}));
    }
  }
}

void CheckpointLedger::ContinueFrom(int64_t step) {
  if (record_.saved().step() > step) record_.clear_saved();
}

bool CheckpointLedger::HasCommitted(const v1::Position& position) const {
  // Before the first step there is nothing to lose.
  if (position.step() == 0 && !position.closed()) return true;
  return record_.has_saved() && Same(record_.saved(), position);
}

bool CheckpointLedger::IsSettled(const v1::Position& position) const {
  return HasCommitted(position) && !record_.has_unmarked() && record_.retired().empty();
}

const v1::CheckpointRef* CheckpointLedger::newest() const {
  return record_.kept().empty() ? nullptr : &*record_.kept().rbegin();
}

const v1::CheckpointRef* CheckpointLedger::saved() const {
  const v1::CheckpointRef* checkpoint = newest();
  const bool descends =
      checkpoint != nullptr && record_.has_saved() && Same(checkpoint->position(), record_.saved());
  return descends ? checkpoint : nullptr;
}

std::string CheckpointLedger::PathOf(const v1::CheckpointRef& checkpoint) const {
  return std::filesystem::path(spec_.checkpoint().dir()) / checkpoint.folder();
}

void CheckpointLedger::RetireOld() {
  std::set<std::string> tags;
  for (int index = record_.kept_size() - 1, age = 0; index >= 0; --index, ++age) {
    const size_t tags_in_newer = tags.size();
    tags.insert(record_.kept(index).tags().begin(), record_.kept(index).tags().end());
    if (age < spec_.checkpoint().keep() || tags.size() > tags_in_newer) continue;
    Retire(LeaseId(record_.kept(index).lease()));
    record_.mutable_kept()->DeleteSubrange(index, 1);
  }
}

void CheckpointLedger::Abandon(const LeaseId& lease, const std::string& error, absl::Time now) {
  Retire(lease);
  error_ = Clipped(error, kMessageBytes);
  event_log_.Warn("a checkpoint was not saved, and will be tried again: " + error_, now);
  retry_delay_ = std::clamp(2 * retry_delay_, kFirstRetryDelay, kLongestRetryDelay);
  retry_at_ = now + retry_delay_;
}

void CheckpointLedger::Announce(const v1::CheckpointRef& checkpoint, absl::Time now) {
  v1::CheckpointEvent& event = *event_log_.Add(now).mutable_checkpoint();
  event.set_step(checkpoint.position().step());
  event.set_path(PathOf(checkpoint));
  *event.mutable_tags() = checkpoint.tags();
}

}  // namespace lockstep::coordinator
