#include "worker/replica/restore.h"

#include <algorithm>
#include <cstdlib>

#include <absl/time/clock.h>

#include "checkpoint/claim.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/fingerprint.h"
#include "common/net/protocol.h"
#include "worker/replica/acceptance.h"
#include "worker/replica/checkpoint_identity.h"
#include "worker/rpc/coordinator_client.h"

namespace lockstep::engine {
namespace {

// The trainers of a job that has just ended may need this long to exit.
constexpr absl::Duration kClaimPatience = absl::Seconds(3);
constexpr absl::Duration kClaimRetryDelay = absl::Milliseconds(50);
// A job that has never reached its store cannot tell an outage of the instance's credential service
// from having no credentials. It tries for this long.
constexpr absl::Duration kCredentialsPatience = absl::Seconds(30);
// A trainer inspects the folder before it has any orders that could give a limit.
constexpr absl::Duration kInspectionTimeout = absl::Seconds(10);

// Waits until no other job on this machine has the folder. A job that has had the folder before
// goes on regardless: it is the earlier one, and the other stops at its next save.
absl::Status AwaitClaim(const v1::Restore& order, const checkpoint::Progress& progress,
                        v1::Restored& report) {
  const char* job = std::getenv(kJobVariable);
  for (const absl::Time end = absl::Now() + kClaimPatience;
       job != nullptr && !checkpoint::ClaimFolder(order.dir(), job);) {
    if (absl::Now() > end) {
      if (order.run() == 0) return FolderInUse(order.dir(), "another job on this machine");
      report.add_warnings("another job has begun to use the checkpoint folder " + order.dir());
      break;
    }
    progress(0);
    absl::SleepFor(kClaimRetryDelay);
  }
  return absl::OkStatus();
}

// Once a job has its run, it only goes back to what it has written or taken over itself.
bool MayRestore(const v1::Restore& order, const checkpoint::FolderName& name) {
  return order.run() == 0 || !order.has_provenance() || name.IsOfJob(order.provenance().job()) ||
         std::ranges::count(order.committed(), name.lease, &v1::CheckpointRef::lease) > 0;
}

absl::StatusOr<bool> LacksExpected(const checkpoint::Store& store, const v1::Restore& order) {
  if (order.expected().empty()) return false;
  ASSIGN_OR_RETURN(const std::vector<checkpoint::FolderName> folders, store.Folders());
  ASSIGN_OR_RETURN(const auto marked, store.List());
  const auto expected =
      checkpoint::FolderName::Parse(order.expected()).value_or(checkpoint::FolderName());
  // It may have been pruned in favour of later ones that the coordinator does not know.
  const auto is_later = [&](const checkpoint::Store::Entry& entry) {
    return entry.name.run == expected.run && entry.name.step > expected.step &&
           MayRestore(order, entry.name);
  };
  return std::ranges::count(folders, order.expected(), &checkpoint::FolderName::ToString) == 0 &&
         std::ranges::none_of(marked, is_later);
}

// An owner may have died between the commit and the mark. Going on without that mark would give up
// the checkpoint. Returns the step of the newest that is not there at all, or -1.
absl::StatusOr<int64_t> MarkCommitted(const checkpoint::Store& store, const v1::Restore& order) {
  int64_t missing_step = -1;
  for (const v1::CheckpointRef& committed : order.committed()) {
    const absl::Status marked = store.Mark(committed.folder());
    if (absl::IsNotFound(marked)) {
      missing_step = committed.position().step();
    } else if (absl::IsResourceExhausted(marked)) {
      return absl::UnavailableError(marked.message());  // A save waits for room too.
    } else if (!marked.ok()) {
      return WithContext(marked,
                         "cannot mark the checkpoint " + committed.folder() + " as committed");
    }
  }
  return missing_step;
}

absl::StatusOr<int64_t> ChooseRun(const checkpoint::Store& store, const v1::Restore& order) {
  if (order.run() != 0) return order.run();
  ASSIGN_OR_RETURN(const auto entries, store.List());
  const int64_t newest = entries.empty() ? 0 : entries.back().name.run;
  return order.fresh() ? std::max(newest, order.runs_elsewhere()) + 1
                       : std::max<int64_t>(newest, 1);
}

v1::Position PositionOf(const checkpoint::Manifest& manifest) {
  v1::Position position;
  position.set_epoch(manifest.epoch);
  position.set_step(manifest.step);
  position.set_closed(manifest.closed);
  return position;
}

v1::CheckpointRef Reference(const checkpoint::Store::Entry& entry) {
  v1::CheckpointRef reference;
  reference.set_lease(entry.name.lease);
  reference.set_folder(entry.name.ToString());
  *reference.mutable_position() = PositionOf(*entry.manifest);
  reference.set_weights_hash(checkpoint::WeightsHash(*entry.manifest));
  reference.mutable_tags()->Assign(entry.manifest->tags.begin(), entry.manifest->tags.end());
  return reference;
}

absl::Status AcceptNewest(checkpoint::Store::Newest newest, const v1::Restore& order,
                          const JobFingerprint& fingerprint, const JobPlan& plan,
                          Restoration& restoration) {
  const auto& provenance = newest.checkpoint.manifest.provenance;
  if (order.run() == 0 && !order.resume_from().empty() &&
      (!provenance || LastPartOf(provenance->init_from) != LastPartOf(order.resume_from()))) {
    return BadInput(order.dir(), " has a checkpoint of step ", newest.checkpoint.manifest.step,
                    " already, which the job would take in place of resume_from; pass --fresh to "
                    "begin a new run there, or remove resume_from");
  }
  for (const auto& entry : newest.history) *restoration.report.add_checkpoints() = Reference(entry);
  restoration.checkpoint = std::move(newest.checkpoint);
  RETURN_IF_ERROR(Accept(order, fingerprint, plan, restoration));
  for (const std::string& warning : newest.warnings) {
    restoration.report.add_warnings(ValidUtf8(warning) + "; using an older one");
  }
  return absl::OkStatus();
}

// Reads the checkpoint that `resume_from` names, without a change to its folder.
absl::StatusOr<checkpoint::Store::Newest> ReadSource(const std::string& source,
                                                     const checkpoint::Progress& progress) {
  ASSIGN_OR_RETURN(const bool is_checkpoint, checkpoint::IsMarked(source));
  if (is_checkpoint) {
    absl::StatusOr<checkpoint::Checkpoint> read = checkpoint::Read(source, progress);
    RETURN_IF_ERROR(WithContext(read.status(), source));
    return checkpoint::Store::Newest{.checkpoint = *std::move(read)};
  }
  const checkpoint::Store store(source, progress);
  ASSIGN_OR_RETURN(const auto entries, store.List());
  if (entries.empty()) return absl::NotFoundError(source + " holds no checkpoint");
  // A job reads its source again if it loses its state early, when the folder may have a newer one.
  if (HasWorker()) {
    return BadInput(source, " is a checkpoint folder; give one of its checkpoints, such as ",
                    store.PathOf(entries.back().name));
  }
  return store.ReadNewest(entries.back().name.run);
}

absl::Status AcceptSource(const v1::Restore& order, const JobFingerprint& fingerprint,
                          const JobPlan& plan, const checkpoint::Progress& progress,
                          Restoration& restoration) {
  absl::StatusOr<checkpoint::Store::Newest> read = ReadSource(order.resume_from(), progress);
  RETURN_IF_ERROR(WithContext(read.status(), HasWorker() ? "resume_from" : kResumeFromVariable));
  v1::Restored& report = restoration.report;
  report.mutable_source()->set_folder(ValidUtf8(read->checkpoint.path));
  *report.mutable_source()->mutable_position() = PositionOf(read->checkpoint.manifest);
  for (const std::string& warning : read->warnings) {
    report.add_warnings(ValidUtf8(warning) + "; using an older one");
  }
  restoration.checkpoint = std::move(read->checkpoint);
  return Accept(order, fingerprint, plan, restoration);
}

absl::StatusOr<Restoration> Search(const v1::Restore& order, const JobFingerprint& fingerprint,
                                   const JobPlan& plan, const checkpoint::Progress& progress) {
  const checkpoint::Store store(order.dir(), progress);
  Restoration restoration;
  v1::Restored& report = restoration.report;
  RETURN_IF_ERROR(AwaitClaim(order, progress, report));
  ASSIGN_OR_RETURN(restoration.lacking, LacksExpected(store, order));
  if (restoration.lacking) return restoration;
  ASSIGN_OR_RETURN(const int64_t missing_step, MarkCommitted(store, order));

  ASSIGN_OR_RETURN(const int64_t run, ChooseRun(store, order));
  report.set_run(run);
  if (order.has_provenance()) {
    report.set_shuffle_version(order.run() == 0 ? plan.shuffle_version : order.shuffle_version());
  }
  absl::StatusOr<checkpoint::Store::Newest> newest =
      store.ReadNewest([&](const checkpoint::FolderName& name) {
        return name.run == run && MayRestore(order, name);
      });
  if (newest.ok()) {
    if (missing_step > newest->checkpoint.manifest.step) {
      newest->warnings.push_back(
          absl::StrCat("the checkpoint of step ", missing_step, " is no longer in ", order.dir()));
    }
    RETURN_IF_ERROR(AcceptNewest(*std::move(newest), order, fingerprint, plan, restoration));
  } else if (absl::IsDataLoss(newest.status())) {
    return absl::DataLossError(absl::StrCat(newest.status().message(), kWayOut));
  } else if (!absl::IsNotFound(newest.status())) {
    return newest.status();
  } else if (!order.committed().empty()) {
    return absl::NotFoundError("the job's checkpoints are no longer in " + order.dir());
  } else if (!order.resume_from().empty()) {
    RETURN_IF_ERROR(AcceptSource(order, fingerprint, plan, progress, restoration));
  } else if (!order.init_from().empty()) {
    absl::StatusOr<WeightsFile> initial = ReadWeights(order.init_from(), progress);
    RETURN_IF_ERROR(WithContext(initial.status(), "init_from"));
    restoration.init_from = *std::move(initial);
  }

  // A folder that cannot be written to is better found now than at the first save.
  RETURN_IF_ERROR(store.Prepare());
  return restoration;
}

}  // namespace

absl::StatusOr<Restoration> CheckpointFinder::Find(const v1::Restore& order,
                                                   const JobFingerprint& fingerprint,
                                                   const JobPlan& plan) {
  if (!first_attempt_) first_attempt_ = absl::Now();
  absl::StatusOr<Restoration> found =
      watchdog_.Run("reading " + order.dir(), absl::Milliseconds(order.stall_timeout_ms()),
                    [order, fingerprint, plan](const checkpoint::Progress& progress) {
                      return Search(order, fingerprint, plan, progress);
                    });
  const bool credentials_may_come =
      absl::IsUnauthenticated(found.status()) &&
      (order.run() != 0 || absl::Now() < *first_attempt_ + kCredentialsPatience);
  if (credentials_may_come || absl::IsDeadlineExceeded(found.status())) {
    return absl::UnavailableError(found.status().message());
  }
  return found;
}

v1::Sighting InspectCheckpointFolder() {
  const char* dir = std::getenv(kCheckpointVariable);
  const char* job = std::getenv(kJobVariable);
  if (dir == nullptr || job == nullptr) return {};
  const auto look = [dir = std::string(dir), job = std::string(job)](
                        const checkpoint::Progress& progress) -> absl::StatusOr<v1::Sighting> {
    // If another job has the folder, that is for the trainer that restores to act on.
    checkpoint::ClaimFolder(dir, job);
    v1::Sighting newest;
    if (IsS3(dir)) return newest;
    ASSIGN_OR_RETURN(const auto entries, checkpoint::Store(dir, progress).List());
    if (entries.empty()) return newest;
    const checkpoint::FolderName& name = entries.back().name;
    newest.set_folder(name.ToString());
    newest.set_run(name.run);
    newest.set_step(name.step);
    return newest;
  };
  return checkpoint::StorageWatchdog(1)
      .Run("listing", kInspectionTimeout, look)
      .value_or(v1::Sighting());
}

JobFingerprint PeekAtStoredFingerprint() {
  // The job's own folder comes last, as its checkpoints take precedence.
  std::vector<std::string> places;
  const char* source = std::getenv(kResumeFromVariable);
  if (source != nullptr && *source != '\0') places.emplace_back(source);
  const char* dir = std::getenv(kCheckpointVariable);
  const char* fresh = std::getenv(kFreshVariable);
  if (dir != nullptr && (fresh == nullptr || fresh != std::string_view("1")))
    places.emplace_back(dir);
  const auto look =
      [places](const checkpoint::Progress& progress) -> absl::StatusOr<JobFingerprint> {
    JobFingerprint newest;
    for (const std::string& place : places) {
      if (const auto manifest = checkpoint::ReadManifest(place); manifest.ok()) {
        newest = manifest->definition;
        continue;
      }
      ASSIGN_OR_RETURN(const auto entries, checkpoint::Store(place, progress).List());
      for (const checkpoint::Store::Entry& entry : entries) {
        if (entry.manifest.ok()) newest = entry.manifest->definition;
      }
    }
    return newest;
  };
  return checkpoint::StorageWatchdog(1)
      .Run("listing", kInspectionTimeout, look)
      .value_or(JobFingerprint());
}

}  // namespace lockstep::engine
