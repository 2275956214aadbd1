#include "worker/replica/changed_settings.h"

#include <algorithm>
#include <set>

#include <absl/strings/match.h>

#include "common/base/status.h"
#include "common/net/protocol.h"
#include "worker/replica/checkpoint_identity.h"
#include "worker/rpc/coordinator_client.h"

namespace lockstep::engine {
namespace {

std::string ValueIn(const JobFingerprint& fingerprint, const std::string& name) {
  const auto found = fingerprint.find(name);
  return found == fingerprint.end() ? "unset" : found->second;
}

// Makes `job` and `saved` agree wherever they may differ without a word.
void IgnoreFreeSettings(JobFingerprint& job, JobFingerprint& saved) {
  // A script's arguments may differ, as they also give its length and where its data is.
  if (job.contains("command") && saved.contains("command")) saved["command"] = job["command"];
  // Cutting a step differently changes the result only in what reproducible mode pins down.
  if (ValueIn(job, "reproducible") == "false" && ValueIn(saved, "reproducible") == "false") {
    saved["micro_batch"] = job["micro_batch"];
  }
  std::erase_if(job, [&](const auto& entry) { return IsUnrecorded(entry.first, saved); });
}

// Returns whether the entry says what the state consists of, or whose it is. Python names an
// optimizer's class "optimizer" or "optimizer NAME", and the built-in trainer uses its job keys.
bool IsFixed(const std::string& name, const std::string& before, const std::string& after) {
  if (name.starts_with("tensor ") || name.starts_with("state.")) return true;
  if (name.starts_with("model.")) return name != "model.dropout";
  if (name.starts_with("optimizer ")) return !absl::StrContains(name, '.');
  // The built-in SGD has a buffer only if it has momentum.
  if (name == "optimizer.momentum") {
    return std::ranges::any_of(std::set{before, after},
                               [](const auto& value) { return value == "0" || value == "unset"; });
  }
  return name == "optimizer" || name == "optimizer.kind" || name == "name" || name == "command" ||
         name == "lanes" || name == kShuffleEntry;
}

absl::Status RefuseFixed(const JobFingerprint& job, const JobFingerprint& saved,
                         const std::string& place) {
  const bool only_lanes = job.size() == 1 && job.contains("lanes");
  return BadInput(
      place, " holds a checkpoint of a different job (here ", DescribeDifferences(job, saved),
      "), and a resume cannot change that; ",
      only_lanes ? "keep global_batch / micro_batch as it was, or " : "",
      HasWorker() ? "pass --fresh to start over beside it, or set another checkpoint.dir. To keep "
                    "the weights, add --init-from"
                  : "give the checkpoint of this program");
}

absl::Status RefuseChanges(const JobFingerprint& job, const JobFingerprint& saved,
                           const std::string& place) {
  return BadInput(
      place, " holds a checkpoint of a different job (here ", DescribeDifferences(job, saved),
      "); ",
      HasWorker() ? "to go on from it with these settings, pass --allow-changes or set the job key "
                    "allow_changes; or pass --fresh to start over beside it, or set another "
                    "checkpoint.dir"
                  : absl::StrCat("to go on from it with these settings, set ",
                                 kAllowChangesVariable, "=1"));
}

}  // namespace

absl::StatusOr<Changes> CompareSettings(JobFingerprint job, JobFingerprint saved, bool allowed,
                                        int64_t step, const std::string& place) {
  IgnoreFreeSettings(job, saved);
  JobFingerprint both = job;
  both.insert(saved.begin(), saved.end());
  JobFingerprint fixed_in_job;
  JobFingerprint fixed_in_saved;
  Changes changes;
  for (const auto& [name, value] : both) {
    const std::string before = ValueIn(saved, name);
    const std::string after = ValueIn(job, name);
    if (before == after) continue;
    if (IsFixed(name, before, after)) {
      fixed_in_job[name] = after;
      fixed_in_saved[name] = before;
    }
    *changes.Add() = MakeChange(step, name, before, after);
  }
  if (!fixed_in_job.empty()) return RefuseFixed(fixed_in_job, fixed_in_saved, place);
  if (!changes.empty() && !allowed) return RefuseChanges(job, saved, place);
  return changes;
}

bool ChangesOrder(const Changes& changes) {
  return std::ranges::any_of(changes, [](const v1::Change& change) {
    const std::string& name = change.name();
    // The built-in trainer's data for evaluation has such a name too.
    return (name.starts_with("data.") && !name.starts_with("data.eval")) || name == "samples" ||
           name == "seed" || name == "shuffle";
  });
}

}  // namespace lockstep::engine
