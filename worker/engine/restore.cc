#include "worker/engine/restore.h"

#include <algorithm>
#include <cstdlib>

#include "common/kernel_facts.h"
#include "common/protocol.h"
#include "common/status.h"
#include "worker/engine/saver.h"

namespace lockstep::engine {
namespace {

constexpr char kWayOut[] = "; pass --fresh to start over beside it, or set another checkpoint.dir";

absl::StatusOr<int64_t> ChooseRun(const checkpoint::Store& store, const v1::Restore& order) {
  if (order.run() != 0) return order.run();
  ASSIGN_OR_RETURN(const auto entries, store.List());
  const int64_t newest = entries.empty() ? 0 : entries.back().name.run;
  return order.fresh() ? std::max(newest, order.runs_elsewhere()) + 1
                       : std::max<int64_t>(newest, 1);
}

absl::Status CheckSameJob(Facts job, Facts saved, const std::string& dir, v1::Restored& report) {
  // A script's arguments also say what may differ, such as its length and where its data is.
  if (job.contains("command") && saved.contains("command") && job["command"] != saved["command"]) {
    report.add_warnings(
        absl::StrCat("the checkpoint was written by another command, ", saved["command"], kWayOut));
    saved["command"] = job["command"];
  }
  // Cutting a step differently changes the result only in what reproducible mode pins down.
  if (job["reproducible"] == "false" && saved["reproducible"] == "false") {
    saved["micro_batch"] = job["micro_batch"];
  }
  std::erase_if(job, [&](const auto& fact) { return IsUnrecorded(fact.first, saved); });
  const std::string differences = DescribeDifferences(job, saved);
  if (differences.empty()) return absl::OkStatus();
  return BadInput(dir, " holds a checkpoint of a different job (here ", differences, ")", kWayOut);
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

absl::StatusOr<checkpoint::Checkpoint> ReadDonor(const std::string& source, Facts definition) {
  ASSIGN_OR_RETURN(const bool is_checkpoint, checkpoint::IsMarked(source));
  std::string path = source;
  if (!is_checkpoint) {
    const checkpoint::Store store(source);
    ASSIGN_OR_RETURN(const auto entries, store.List());
    if (entries.empty()) return absl::NotFoundError(source + " holds no checkpoint");
    path = store.PathOf(entries.back().name);
  }
  ASSIGN_OR_RETURN(checkpoint::Checkpoint donor, checkpoint::Read(path));
  Facts offered = donor.manifest.definition;
  for (Facts* facts : {&definition, &offered}) {
    std::erase_if(*facts, [](const auto& fact) { return !fact.first.starts_with("tensor "); });
  }
  const std::string differences = DescribeDifferences(definition, offered);
  if (!differences.empty()) return BadInput(path, " holds another model (here ", differences, ")");
  return donor;
}

}  // namespace

absl::StatusOr<Restoration> FindCheckpoint(const v1::Restore& order, const Facts& definition) {
  const checkpoint::Store store(order.dir());
  Restoration restoration;
  if (!order.expected().empty()) {
    ASSIGN_OR_RETURN(const std::vector<checkpoint::FolderName> folders, store.Folders());
    ASSIGN_OR_RETURN(const auto marked, store.List());
    const auto expected =
        checkpoint::FolderName::Parse(order.expected()).value_or(checkpoint::FolderName());
    // It may have been pruned in favour of later ones that the coordinator does not know.
    const auto is_later = [&](const checkpoint::Store::Entry& entry) {
      return entry.name.run == expected.run && entry.name.step > expected.step;
    };
    restoration.lacking =
        std::ranges::count(folders, order.expected(), &checkpoint::FolderName::ToString) == 0 &&
        std::ranges::none_of(marked, is_later);
    if (restoration.lacking) return restoration;
  }
  // Its owner may have died between the commit and the mark. If it is missing, that shows below.
  for (const v1::CheckpointRef& committed : order.committed()) {
    if (const absl::Status marked = store.Mark(committed.folder()); absl::IsUnavailable(marked))
      return marked;
  }

  ASSIGN_OR_RETURN(const int64_t run, ChooseRun(store, order));
  restoration.report.set_run(run);
  absl::StatusOr<checkpoint::Store::Newest> newest = store.ReadNewest(run);
  if (newest.ok()) {
    RETURN_IF_ERROR(CheckSameJob(WithFacts(definition, order.facts()),
                                 newest->checkpoint.manifest.definition, order.dir(),
                                 restoration.report));
    for (const auto& entry : newest->history) {
      *restoration.report.add_checkpoints() = Reference(entry);
    }
    for (const std::string& warning : newest->warnings) {
      restoration.report.add_warnings(ValidUtf8(warning) + "; using an older one");
    }
    restoration.checkpoint = std::move(newest->checkpoint);
  } else if (absl::IsDataLoss(newest.status())) {
    return absl::DataLossError(absl::StrCat(newest.status().message(), kWayOut));
  } else if (!absl::IsNotFound(newest.status())) {
    return newest.status();
  } else if (!order.committed().empty()) {
    return absl::NotFoundError("the job's checkpoints are no longer in " + order.dir());
  } else if (!order.init_from().empty()) {
    absl::StatusOr<checkpoint::Checkpoint> donor = ReadDonor(order.init_from(), definition);
    RETURN_IF_ERROR(WithContext(donor.status(), "init_from"));
    restoration.donor = *std::move(donor);
  }

  // Better to learn now than at the first save that there can be none.
  RETURN_IF_ERROR(store.Prepare());
  return restoration;
}

v1::Sighting LookAround() {
  v1::Sighting newest;
  const char* dir = std::getenv(kCheckpointVariable);
  if (dir == nullptr || IsS3(dir)) return newest;
  if (const auto entries = checkpoint::Store(dir).List(); entries.ok() && !entries->empty()) {
    const checkpoint::FolderName& name = entries->back().name;
    newest.set_folder(name.ToString());
    newest.set_run(name.run);
    newest.set_step(name.step);
  }
  return newest;
}

}  // namespace lockstep::engine
