#include "coordinator/core/launch.h"

#include <algorithm>
#include <tuple>

#include <absl/strings/str_cat.h>

#include "common/base/status.h"
#include "common/base/text.h"

namespace lockstep::coordinator {
namespace {

// A rank's holder that is heard this long after its rival has come is alive.
constexpr absl::Duration kTimeToProveAlive = absl::Seconds(1);
// This keeps a worker's counts from overflowing.
constexpr int kMostInHistory = 1'000'000'000;

std::string NodesFlag(const v1::LaunchNode& node) {
  return node.min_nodes() == node.max_nodes()
             ? absl::StrCat(node.min_nodes())
             : absl::StrCat(node.min_nodes(), ":", node.max_nodes());
}

// A later history of one launch compares as greater.
auto Lateness(const v1::LaunchHistory& history) {
  return std::tuple(history.jobs(), !history.fresh(), history.starts(), history.failures(),
                    history.torchrun_script(), history.world_size());
}

}  // namespace

absl::Status Launch::CheckAgainst(const Host& host, const v1::AttachWorkerRequest& request) {
  const v1::LaunchNode& own = request.launch();
  const auto compare = [](std::string_view what, const auto& here, const auto& there) {
    if (here == there) return absl::OkStatus();
    return absl::FailedPreconditionError(
        Printable(absl::StrCat(what, " is ", here, " on this node, but ", there,
                               " on the one that hosts the launch; give all nodes the same")));
  };
  const auto backend = [](const v1::LaunchNode& node) -> std::string_view {
    return node.fixed_ranks() ? "static" : "c10d";
  };
  const auto snapshots = [](const v1::LaunchNode& node) -> std::string_view {
    return node.snapshots() ? "on" : "off";
  };
  RETURN_IF_ERROR(compare("--rdzv-id", own.rdzv_id(), host.terms.rdzv_id()));
  RETURN_IF_ERROR(compare("--rdzv-backend", backend(own), backend(host.terms)));
  RETURN_IF_ERROR(compare("--nnodes", NodesFlag(own), NodesFlag(host.terms)));
  RETURN_IF_ERROR(compare("--snapshots", snapshots(own), snapshots(host.terms)));
  RETURN_IF_ERROR(compare("the device", request.device(), host.device));
  // Without fixed ranks, any node may have to stand in for any other.
  return own.fixed_ranks() ? absl::OkStatus()
                           : compare("--nproc-per-node", request.slots(), host.slots);
}

absl::Status Launch::ClaimRank(const v1::AttachWorkerRequest& request, const Nodes& nodes,
                               bool has_job, absl::Time now) {
  const WorkerId worker(request.worker());
  const int rank = request.launch().node_rank();
  if (rank < 0 || rank >= request.launch().max_nodes())
    return BadInput("a node's rank must be less than the number of nodes");
  Holder& holder = holders_[rank];
  if (has_job && !holder.worker.empty() && holder.slots != request.slots()) {
    return absl::FailedPreconditionError(absl::StrCat("--nproc-per-node is ", request.slots(),
                                                      ", but the job began with ", holder.slots,
                                                      " on node ", rank, "; give the same again"));
  }
  const auto rival = holder.worker == worker ? nodes.end() : nodes.find(holder.worker);
  if (rival == nodes.end() || !rival->second.reachable() || rival->second.draining) {
    holder = {worker, request.slots()};
    awaiting_since_.erase(worker);
    return absl::OkStatus();
  }
  const absl::Time since = awaiting_since_.try_emplace(worker, now).first->second;
  if (rival->second.last_heard < since + kTimeToProveAlive) return absl::OkStatus();
  awaiting_since_.erase(worker);
  return absl::FailedPreconditionError(absl::StrCat("--node-rank is ", rank, ", which ",
                                                    rival->second.name,
                                                    " has already; give each node its own"));
}

absl::Status Launch::Admit(const v1::AttachWorkerRequest& request, const Nodes& nodes, bool has_job,
                           absl::Time now) {
  if (!host_ && request.launch().hosts())
    host_ = {request.launch(), request.device(), request.slots()};
  if (!host_) return absl::UnavailableError("the host's own worker has yet to come");
  RETURN_IF_ERROR(CheckAgainst(*host_, request));
  if (request.launch().fixed_ranks() && !request.draining())
    RETURN_IF_ERROR(ClaimRank(request, nodes, has_job, now));
  if (!has_job && Lateness(request.history()) > Lateness(earlier_)) earlier_ = request.history();
  return absl::OkStatus();
}

bool Launch::Continue(JobRecord& job, ProgressRecord& progress) const {
  if (!host_ || earlier_.jobs() <= 0) return false;
  job.set_fresh(earlier_.fresh());
  if (!job.has_gang()) return true;
  job.set_device(host_->device);
  GangRecord& gang = *job.mutable_gang();
  gang.set_number(std::clamp(earlier_.starts(), 0, kMostInHistory));
  gang.set_start_reason("the host came back");
  if (earlier_.torchrun_script()) gang.set_confirmed(true);
  job.mutable_snapshots()->set_first_id(earlier_.first_snapshot());
  job.mutable_snapshots()->set_world_size(
      std::clamp(earlier_.world_size(), 0, job.spec().workers().max()));
  progress.set_failures(std::clamp(earlier_.failures(), 0, kMostInHistory));
  return true;
}

v1::LaunchHistory Launch::HistoryOf(const JobRecord& job, const ProgressRecord& progress) const {
  v1::LaunchHistory history;
  history.set_jobs(std::clamp(earlier_.jobs(), 0, kMostInHistory) + 1);
  history.set_first_snapshot(job.snapshots().first_id());
  history.set_world_size(job.snapshots().world_size());
  history.set_fresh(job.fresh() && job.ledger().kept().empty() && history.first_snapshot() == 0);
  if (!job.has_gang()) return history;
  history.set_starts(static_cast<int32_t>(job.gang().number()));
  history.set_failures(progress.failures());
  history.set_torchrun_script(job.gang().confirmed());
  return history;
}

}  // namespace lockstep::coordinator
