#include "worker/daemon/own_job.h"

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/protocol.h"

namespace lockstep::daemon {
namespace {

// Fails unless `value` is made of letters, digits and `others`.
absl::Status CheckPlain(std::string_view name, std::string_view value, std::string_view others) {
  const auto fits = [&](char c) { return absl::ascii_isalnum(c) || absl::StrContains(others, c); };
  if (!value.starts_with('.') && std::ranges::all_of(value, fits)) return absl::OkStatus();
  return BadInput("the coordinator has sent '", Printable(Clipped(value, 100)), "' as ", name,
                  ", which no node of a launch accepts");
}

}  // namespace

// The result is built up from the spec, so that a new field of Assignment is left out by default.
absl::Status OwnJob::Impose(v1::Assignment& assignment) const {
  const v1::Assignment given = std::exchange(assignment, common_);
  RETURN_IF_ERROR(CheckPlain("a job's id", given.job(), "-_"));
  RETURN_IF_ERROR(CheckPlain("a trainer's id", given.trainer(), "-_."));
  assignment.set_job(given.job());
  assignment.set_trainer(given.trainer());
  assignment.set_slot(given.slot());
  assignment.set_rank(given.rank());
  *assignment.mutable_local_slots() = given.local_slots();
  assignment.set_hosts_store(given.hosts_store());
  assignment.set_stop_signal(given.stop_signal());
  assignment.set_grace(given.grace());
  assignment.set_token(given.token());
  assignment.set_needs_lease(given.needs_lease());

  auto& environment = *assignment.mutable_environment();
  environment[kJobVariable] = given.job();
  if (!given.trainer().empty()) environment[kTrainerVariable] = given.trainer();
  const auto pass_on = [&](std::initializer_list<const char*> names) -> absl::Status {
    for (const char* name : names) {
      const auto found = given.environment().find(name);
      if (found == given.environment().end()) continue;
      RETURN_IF_ERROR(
          CheckPlain(name, found->second, found->first == "MASTER_ADDR" ? "-_.:%" : ""));
      environment[name] = found->second;
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(pass_on({kMaxTrainersVariable, kFreshVariable}));
  if (given.local_slots().empty()) return absl::OkStatus();
  RETURN_IF_ERROR(pass_on({"RANK", "ROLE_RANK", "WORLD_SIZE", "ROLE_WORLD_SIZE", "LOCAL_RANK",
                           "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "MASTER_PORT",
                           "MASTER_ADDR"}));
  const auto count = given.environment().find("TORCHELASTIC_RESTART_COUNT");
  int64_t restarts = 0;
  if (count == given.environment().end() || !absl::SimpleAtoi(count->second, &restarts))
    return BadInput("the coordinator has not said how often the group has started");
  AddGroupSettings(spec_, restarts, assignment);
  return absl::OkStatus();
}

absl::Status OwnJob::Impose(v1::AttachWorkerResponse& orders) const {
  for (auto* assignments : {orders.mutable_assignments(), orders.mutable_standby()}) {
    for (v1::Assignment& assignment : *assignments) RETURN_IF_ERROR(Impose(assignment));
  }
  for (v1::SnapshotOrders& snapshots : *orders.mutable_snapshots()) {
    // The series names a folder within `dir`. It stays the host's, so that the nodes' shards meet
    // there even if their commands differ.
    RETURN_IF_ERROR(CheckPlain("a series of snapshots", snapshots.series(), "-_"));
    snapshots.set_dir(spec_.checkpoint().dir());
  }
  return absl::OkStatus();
}

}  // namespace lockstep::daemon
