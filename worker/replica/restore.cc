#include "worker/replica/restore.h"

#include <algorithm>
#include <cstdlib>

#include <absl/strings/str_split.h>
#include <absl/time/clock.h>

#include "checkpoint/claim.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/fingerprint.h"
#include "common/net/protocol.h"
#include "worker/data/sampler.h"
#include "worker/replica/checkpoint_identity.h"

namespace lockstep::engine {
namespace {

constexpr char kWayOut[] = "; pass --fresh to start over beside it, or set another checkpoint.dir";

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

absl::Status CheckSameJob(JobFingerprint job, JobFingerprint saved, const std::string& dir) {
  // A script's arguments may differ, as they also give its length and where its data is.
  if (job.contains("command") && saved.contains("command")) saved["command"] = job["command"];
  // Cutting a step differently changes the result only in what reproducible mode pins down.
  const auto is_free = [](const JobFingerprint& fingerprint) {
    return fingerprint.contains("reproducible") && fingerprint.at("reproducible") == "false";
  };
  if (is_free(job) && is_free(saved)) saved["micro_batch"] = job["micro_batch"];
  std::erase_if(job, [&](const auto& entry) { return IsUnrecorded(entry.first, saved); });
  const std::string differences = DescribeDifferences(job, saved);
  if (differences.empty()) return absl::OkStatus();
  return BadInput(dir, " holds a checkpoint of a different job (here ", differences, ")", kWayOut);
}

// `command` is a list such as "[python, train.py]". Each environment has its own path to Python.
std::string_view WithoutInterpreter(std::string_view command) {
  const std::pair<std::string_view, std::string_view> words =
      absl::StrSplit(command, absl::MaxSplits(", ", 1));
  const std::string_view program = words.first.substr(words.first.find_last_of("[/") + 1);
  return program.starts_with("python") ? words.second : command;
}

// Says how the job that wrote `saved` was started otherwise than this one, or returns nothing.
std::string DescribeOtherStart(const v1::Restore& order, const checkpoint::Manifest& saved) {
  const auto now = order.facts().find("command");
  const auto then = saved.definition.find("command");
  if (now != order.facts().end() && then != saved.definition.end() &&
      WithoutInterpreter(now->second) != WithoutInterpreter(then->second)) {
    return "another command, " + then->second;
  }
  if (!order.has_provenance() || !saved.provenance) return "";
  if (now != order.facts().end() && saved.provenance->env_hash != order.provenance().env_hash()) {
    return "a job with another env";
  }
  // The folder of both jobs may have been moved since.
  const auto name_of = [](const std::string& path) { return path.substr(path.rfind('/') + 1); };
  if (!order.provenance().init_from().empty() &&
      name_of(saved.provenance->init_from) != name_of(order.provenance().init_from())) {
    return "a job with another init_from";
  }
  return "";
}

// Returns whether `saved` leaves nothing to train, which is an error unless it is this job's
// result.
absl::StatusOr<bool> CheckEnd(const v1::Restore& order, const JobPlan& plan,
                              const checkpoint::Checkpoint& checkpoint, v1::Restored& report) {
  const checkpoint::Manifest& saved = checkpoint.manifest;
  if (report.checkpoints().rbegin()->lease() == order.final_lease()) return true;
  // A program that left its loop early would have stopped there with any length up to that one.
  const bool stopped_early = saved.closed && saved.provenance &&
                             saved.step < saved.provenance->total_steps &&
                             plan.total_steps <= saved.provenance->total_steps;
  const bool has_last_step = saved.step == plan.total_steps ||
                             (saved.epoch == plan.last_epoch && plan.ends_epoch(checkpoint));
  const bool at_end = stopped_early || saved.step > plan.total_steps ||
                      saved.epoch > plan.last_epoch || (has_last_step && saved.closed);
  // A job that has restored before has had the warnings and errors below.
  if (order.run() != 0) return at_end;
  const std::string other = DescribeOtherStart(order, saved);
  if (!at_end && saved.step < plan.total_steps) {
    if (!other.empty())
      report.add_warnings(absl::StrCat("the checkpoint was written by ", other, kWayOut));
    return false;
  }
  if (!other.empty()) {
    return BadInput(order.dir(), " holds the result of ", other,
                    ", so nothing would be trained; pass --fresh to start over beside it, or give "
                    "this job another name or checkpoint.dir");
  }
  if (saved.step > plan.total_steps) {
    return BadInput(order.dir(), " holds a checkpoint of step ", saved.step,
                    ", but this job ends at step ", plan.total_steps, kWayOut);
  }
  if (!at_end) return false;  // The code after the last steps has yet to run.
  report.add_warnings(absl::StrCat(
      "the job had ended at step ", saved.step,
      ", so nothing is trained; raise its length to go on, or pass --fresh to start over"));
  return true;
}

v1::CheckpointRef Reference(const checkpoint::Store::Entry& entry) {
  v1::CheckpointRef reference;
  reference.set_lease(entry.name.lease);
  reference.set_folder(entry.name.ToString());
  reference.mutable_position()->set_epoch(entry.manifest->epoch);
  reference.mutable_position()->set_step(entry.manifest->step);
  reference.mutable_position()->set_closed(entry.manifest->closed);
  reference.set_weights_hash(checkpoint::WeightsHash(*entry.manifest));
  reference.mutable_tags()->Assign(entry.manifest->tags.begin(), entry.manifest->tags.end());
  return reference;
}

absl::StatusOr<checkpoint::Checkpoint> ReadInitFrom(const std::string& source,
                                                    JobFingerprint fingerprint,
                                                    const checkpoint::Progress& progress) {
  ASSIGN_OR_RETURN(const bool is_checkpoint, checkpoint::IsMarked(source));
  std::string path = source;
  if (!is_checkpoint) {
    const checkpoint::Store store(source, progress);
    ASSIGN_OR_RETURN(const auto entries, store.List());
    if (entries.empty()) return absl::NotFoundError(source + " holds no checkpoint");
    path = store.PathOf(entries.back().name);
  }
  ASSIGN_OR_RETURN(checkpoint::Checkpoint initial, checkpoint::Read(path, progress));
  JobFingerprint offered = initial.manifest.definition;
  for (JobFingerprint* entries : {&fingerprint, &offered}) {
    std::erase_if(*entries, [](const auto& entry) { return !entry.first.starts_with("tensor "); });
  }
  const std::string differences = DescribeDifferences(fingerprint, offered);
  if (!differences.empty()) return BadInput(path, " holds another model (here ", differences, ")");
  return initial;
}

absl::Status AcceptNewest(checkpoint::Store::Newest newest, const v1::Restore& order,
                          const JobFingerprint& fingerprint, const JobPlan& plan,
                          Restoration& restoration) {
  v1::Restored& report = restoration.report;
  const checkpoint::Manifest& manifest = newest.checkpoint.manifest;
  const bool computed = manifest.definition.contains(kShuffleEntry);
  if (computed && !order.has_provenance()) {
    return BadInput(order.dir(),
                    " holds a run whose shuffle this coordinator does not know; upgrade it");
  }
  report.set_shuffle_version(computed ? kComputedShuffle : kStoredShuffle);
  RETURN_IF_ERROR(
      CheckSameJob(CheckpointFingerprint(fingerprint, order.facts(), report.shuffle_version()),
                   manifest.definition, order.dir()));
  for (const auto& entry : newest.history) *report.add_checkpoints() = Reference(entry);
  ASSIGN_OR_RETURN(restoration.at_end, CheckEnd(order, plan, newest.checkpoint, report));
  for (const std::string& warning : newest.warnings) {
    report.add_warnings(ValidUtf8(warning) + "; using an older one");
  }
  restoration.checkpoint = std::move(newest.checkpoint);
  return absl::OkStatus();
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
  } else if (!order.init_from().empty()) {
    absl::StatusOr<checkpoint::Checkpoint> initial =
        ReadInitFrom(order.init_from(), fingerprint, progress);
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
  const char* dir = std::getenv(kCheckpointVariable);
  const char* fresh = std::getenv(kFreshVariable);
  if (dir == nullptr || (fresh != nullptr && fresh == std::string_view("1"))) return {};
  const auto look = [dir = std::string(dir)](
                        const checkpoint::Progress& progress) -> absl::StatusOr<JobFingerprint> {
    ASSIGN_OR_RETURN(const auto entries, checkpoint::Store(dir, progress).List());
    JobFingerprint newest;
    for (const checkpoint::Store::Entry& entry : entries) {
      if (entry.manifest.ok()) newest = entry.manifest->definition;
    }
    return newest;
  };
  return checkpoint::StorageWatchdog(1)
      .Run("listing", kInspectionTimeout, look)
      .value_or(JobFingerprint());
}

}  // namespace lockstep::engine
