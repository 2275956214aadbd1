#include "worker/replica/acceptance.h"

#include <string>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include "common/base/status.h"
#include "worker/data/sampler.h"
#include "worker/replica/changed_settings.h"
#include "worker/replica/checkpoint_identity.h"
#include "worker/rpc/coordinator_client.h"
#include "worker/state/lanes.h"

namespace lockstep::engine {
namespace {

// A job with more steps has no end in sight, and the coordinator would refuse a number far above.
constexpr int64_t kLongestJob = int64_t{1} << 59;

// `command` is a list such as "[python, train.py]". Each environment has its own path to Python.
std::string_view WithoutInterpreter(std::string_view command) {
  const std::pair<std::string_view, std::string_view> words =
      absl::StrSplit(command, absl::MaxSplits(", ", 1));
  const std::string_view program = words.first.substr(words.first.find_last_of("[/") + 1);
  return program.starts_with("python") ? words.second : command;
}

// Returns how this job's command and env differ from those of the job that wrote `saved`.
Changes CompareCommands(const v1::Restore& order, const checkpoint::Manifest& saved) {
  Changes changes;
  const auto now = order.facts().find("command");
  const auto then = saved.definition.find("command");
  if (now == order.facts().end() || then == saved.definition.end()) return changes;
  if (WithoutInterpreter(now->second) != WithoutInterpreter(then->second)) {
    *changes.Add() = MakeChange(saved.step, "command", then->second, now->second);
  }
  const std::string& env_hash = order.provenance().env_hash();
  if (order.has_provenance() && saved.provenance && saved.provenance->env_hash != env_hash) {
    *changes.Add() =
        MakeChange(saved.step, "the hash of env", saved.provenance->env_hash, env_hash);
  }
  return changes;
}

// Says how the job that wrote `saved` was started otherwise than this one, or returns nothing. It
// leaves out what the job records as changes.
std::string DescribeOtherStart(const v1::Restore& order, const checkpoint::Manifest& saved) {
  if (const Changes changes = CompareCommands(order, saved);
      !changes.empty() && !order.allow_changes()) {
    return changes[0].name() == "command" ? "another command, " + changes[0].before()
                                          : "a job with another env";
  }
  if (!order.provenance().init_from().empty() && saved.provenance &&
      LastPartOf(saved.provenance->init_from) != LastPartOf(order.provenance().init_from())) {
    return "a job with another init_from";
  }
  return "";
}

// A program that left its loop early would have stopped there with any length up to that one.
bool WouldStopThere(const JobPlan& plan, const checkpoint::Checkpoint& last) {
  if (plan.is_longer_than) return !plan.is_longer_than(last);
  const checkpoint::Manifest& saved = last.manifest;
  return saved.provenance && saved.step < saved.provenance->total_steps &&
         plan.total_steps <= saved.provenance->total_steps;
}

// Returns whether the restored checkpoint leaves nothing to train, which is an error unless it is
// this job's result. `place` is where the user would look for it.
absl::StatusOr<bool> CheckEnd(const v1::Restore& order, const JobPlan& plan,
                              const std::string& place, Restoration& restoration) {
  v1::Restored& report = restoration.report;
  const checkpoint::Manifest& saved = restoration.checkpoint->manifest;
  if (!report.has_source() && report.checkpoints().rbegin()->lease() == order.final_lease())
    return true;
  const bool stopped_early =
      saved.closed && !order.allow_changes() && WouldStopThere(plan, *restoration.checkpoint);
  const bool has_last_step =
      saved.step == plan.total_steps || (saved.epoch == plan.last_epoch && restoration.ends_epoch);
  const bool at_end = stopped_early || saved.step > plan.total_steps ||
                      saved.epoch > plan.last_epoch || (has_last_step && saved.closed);
  // A job that has restored before has had the warnings and errors below.
  if (order.run() != 0) return at_end;
  const std::string other = report.has_source() ? "" : DescribeOtherStart(order, saved);
  if (!at_end && saved.step < plan.total_steps) {
    if (!other.empty())
      report.add_warnings(absl::StrCat("the checkpoint was written by ", other, kWayOut));
    return false;
  }
  if (!report.changes().empty() && HasWorker()) {
    return BadInput(place, " holds a checkpoint of step ", saved.step,
                    ", and leaves no step for the changed settings; make the job longer, or pass "
                    "--fresh to start over beside it");
  }
  if (!other.empty()) {
    return BadInput(place, " holds the result of ", other,
                    ", so nothing would be trained; pass --fresh to start over beside it, or give "
                    "this job another name or checkpoint.dir");
  }
  if (saved.step > plan.total_steps) {
    // The steps of the epochs before an origin are no longer known.
    const std::string end = plan.last_epoch < plan.origin.epoch()
                                ? absl::StrCat("with epoch ", plan.last_epoch)
                                : absl::StrCat("at step ", plan.total_steps);
    return BadInput(place, " holds a checkpoint of step ", saved.step, ", but this job ends ", end,
                    report.has_source() ? "; make it longer" : kWayOut);
  }
  if (!at_end) return false;  // The code after the last steps has yet to run.
  report.add_warnings(absl::StrCat("the job had ended at step ", saved.step,
                                   ", so nothing is trained; raise its length to go on",
                                   has_last_step ? "" : " (or pass --allow-changes)",
                                   report.has_source() ? "" : ", or pass --fresh to start over"));
  return true;
}

// Returns the settings that this job changes in going on from `saved`.
absl::StatusOr<Changes> FindChanges(const v1::Restore& order, const JobFingerprint& fingerprint,
                                    const checkpoint::Manifest& saved, const v1::Restored& report,
                                    bool allowed, const std::string& place) {
  JobFingerprint own = CheckpointFingerprint(fingerprint, order.facts(), report.shuffle_version());
  JobFingerprint theirs = saved.definition;
  // A job may take up the checkpoint of any other that it names.
  if (report.has_source()) {
    for (JobFingerprint* entries : {&own, &theirs}) {
      entries->erase("name");
      entries->erase("command");
    }
  }
  ASSIGN_OR_RETURN(Changes changes, CompareSettings(own, theirs, allowed, saved.step, place));
  // A program without a worker does not know its command.
  if (allowed && HasWorker()) changes.MergeFrom(CompareCommands(order, saved));
  return changes;
}

}  // namespace

std::string_view LastPartOf(std::string_view path) {
  path = path.substr(0, path.find_last_not_of('/') + 1);
  return path.substr(path.rfind('/') + 1);
}

absl::Status Accept(const v1::Restore& order, const JobFingerprint& fingerprint,
                    const JobPlan& given_plan, Restoration& restoration) {
  v1::Restored& report = restoration.report;
  checkpoint::Checkpoint& checkpoint = *restoration.checkpoint;
  const checkpoint::Manifest& saved = checkpoint.manifest;
  const std::string& place = report.has_source() ? checkpoint.path : order.dir();
  const bool computed = saved.definition.contains(kShuffleEntry);
  if (computed && !order.has_provenance()) {
    return BadInput(place, " holds a run whose shuffle this coordinator does not know; upgrade it");
  }
  if (saved.origin.ByteSizeLong() > 0 && !order.has_allow_changes()) {
    return BadInput(place,
                    " holds a run whose batch size or data has changed, which this "
                    "coordinator cannot follow; upgrade it");
  }
  report.set_shuffle_version(computed ? kComputedShuffle : kStoredShuffle);
  // The job's own checkpoints have its settings already, and a rollback must leave them as they
  // are.
  const bool is_own = !report.has_source() && report.checkpoints().rbegin()->lease().starts_with(
                                                  order.provenance().job() + ".");
  const bool allowed = order.allow_changes() && !is_own;
  ASSIGN_OR_RETURN(*report.mutable_changes(),
                   FindChanges(order, fingerprint, saved, report, allowed, place));
  *report.mutable_earlier_changes() = saved.changes;

  const JobPlan plan = given_plan.going_on_from ? given_plan.going_on_from(saved) : given_plan;
  if (plan.origin.ByteSizeLong() > 0) *report.mutable_origin() = plan.origin;
  restoration.ends_epoch = plan.ends_epoch(checkpoint);
  ASSIGN_OR_RETURN(restoration.at_end, CheckEnd(order, plan, place, restoration));
  if (report.has_origin() && plan.total_steps <= kLongestJob)
    report.set_total_steps(plan.total_steps);
  if (!allowed) return absl::OkStatus();

  Resumption& resumption =
      restoration.resumption.emplace(Resumption{.epoch = saved.epoch, .stretch = plan.stretch});
  for (const v1::Change& change : report.changes()) {
    resumption.earlier_values[change.name()] = change.before();
  }
  if (ChangesOrder(report.changes())) {
    report.set_shuffle_version(plan.shuffle_version);
    // A stream's cursors mean nothing in another order, so the epoch begins again unless it is
    // over.
    if (!restoration.ends_epoch) checkpoint.parts.erase(kLanesPart);
  }
  return absl::OkStatus();
}

}  // namespace lockstep::engine
