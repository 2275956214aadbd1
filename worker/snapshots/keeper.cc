#include "worker/snapshots/keeper.h"

#include <sys/eventfd.h>

#include <algorithm>

#include <absl/log/check.h>

#include "common/base/messages.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/credentials.h"

namespace lockstep::snapshots {
namespace {

// A coordinator that has lost its state has this long to start the same command again.
constexpr absl::Duration kKeepUnordered = absl::Minutes(5);

}  // namespace

absl::StatusOr<std::unique_ptr<Keeper>> Keeper::Create() {
  std::unique_ptr<Keeper> keeper(new Keeper());
  keeper->socket_name_ = "lockstep-" + MakeSecret();
  ASSIGN_OR_RETURN(keeper->listener_, ScriptConnection::Listen(keeper->socket_name_));
  keeper->wake_ = std::make_shared<const Descriptor>(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  CHECK(keeper->wake_->valid());
  return keeper;
}

void Keeper::Assign(const v1::AttachWorkerResponse& orders, absl::Time now) {
  assignments_.clear();
  for (const v1::Assignment& assignment : orders.assignments())
    assignments_[assignment.trainer()] = assignment;
  for (auto& [id, job] : jobs_) {
    if (std::ranges::find(orders.snapshots(), id, &v1::SnapshotOrders::job) !=
        orders.snapshots().end()) {
      job.unused_since.reset();
    } else if (!job.unused_since) {
      job.unused_since = now;
    }
  }
  for (const v1::SnapshotOrders& own : orders.snapshots()) {
    if (server_.ok() && *server_ == nullptr) server_ = PeerServer::Start(host_);
    JobSnapshots& job = JobFor(own).snapshots;
    job.SetOrders(own, orders.name());
    if (server_.ok()) (*server_)->Offer(own.job(), own.token(), job.shelf());
  }
}

Keeper::Job& Keeper::JobFor(const v1::SnapshotOrders& orders) {
  const auto [entry, is_new] = jobs_.try_emplace(orders.job(), wake_);
  if (!is_new) return entry->second;
  for (auto earlier = jobs_.begin(); earlier != jobs_.end(); ++earlier) {
    Job& job = earlier->second;
    if (!job.unused_since || job.snapshots.orders().series() != orders.series() ||
        job.snapshots.shelf()->List().empty()) {
      continue;
    }
    entry->second.snapshots.Inherit(job.snapshots);
    jobs_.erase(earlier);
    break;
  }
  return entry->second;
}

void Keeper::Service(absl::Time now) {
  eventfd_t ignored = 0;
  eventfd_read(wake_->get(), &ignored);
  std::erase_if(jobs_, [&](const auto& entry) {
    const Job& job = entry.second;
    return job.unused_since &&
           (now > *job.unused_since + kKeepUnordered || job.snapshots.shelf()->List().empty());
  });
  for (auto& [id, job] : jobs_) {
    if (!job.unused_since) job.snapshots.Service(now);
  }
  while (std::optional<ScriptConnection> connection = ScriptConnection::Accept(listener_))
    scripts_.push_back({.connection = *std::move(connection)});
  for (Script& script : scripts_) ServiceScript(script);
  // A process's last status stays in the report for as long as the process is assigned.
  std::erase_if(scripts_, [&](const Script& script) {
    const std::string& trainer = script.status.trainer();
    return trainer.empty() ? !script.connection.open() : !assignments_.contains(trainer);
  });
}

void Keeper::ServiceScript(Script& script) {
  while (std::optional<ScriptConnection::Request> request = script.connection.Receive())
    Handle(script, *std::move(request));
  const auto assignment = assignments_.find(script.status.trainer());
  if (assignment == assignments_.end()) return;
  if (const auto job = jobs_.find(assignment->second.job()); job != jobs_.end())
    SendOrders(script, assignment->second, job->second.snapshots);
}

void Keeper::Handle(Script& script, ScriptConnection::Request request) {
  const ScriptRequest& message = request.message;
  if (message.has_status()) {
    // A second process of one trainer could not tell its snapshots from the first one's.
    const auto is_rival = [&](const Script& other) {
      return &other != &script && other.status.trainer() == message.status().trainer();
    };
    if (std::ranges::any_of(scripts_, is_rival)) return script.connection.Close();
    script.status = message.status();
    return;
  }
  const auto assignment = assignments_.find(script.status.trainer());
  if (assignment == assignments_.end() || !jobs_.contains(assignment->second.job())) return;
  Shelf& shelf = *jobs_.at(assignment->second.job()).snapshots.shelf();
  if (message.has_claim()) {
    ScriptResponse response;
    response.set_granted(shelf.Claim(message.claim().snapshot(), message.claim().name()));
    const Descriptor spare =
        response.granted() ? shelf.TakeSpare(message.claim().name()) : Descriptor();
    script.connection.Send(response, spare.valid() ? std::vector{spare.get()} : std::vector<int>());
  } else if (IsPartName(message.part().name()) && request.file.valid()) {
    shelf.AddPart(message.part().snapshot(), message.part().name(), Part(std::move(request.file)));
  } else if (message.has_shard()) {
    shelf.AddShard(message.shard());
  }
}

void Keeper::SendOrders(Script& script, const v1::Assignment& assignment, const JobSnapshots& job) {
  const v1::SnapshotOrders& orders = job.orders();
  ScriptResponse response;
  if (!script.started) {
    if (!orders.has_resume_from()) return;
    v1::Shards wanted;
    wanted.mutable_snapshot()->set_id(orders.resume_from());
    if (orders.resume_from() != 0) wanted.add_ranks(assignment.rank());
    const absl::StatusOr<Bundle> bundle = job.shelf()->Get(wanted);
    if (!bundle.ok()) return;
    v1::Shard& start = *response.mutable_start();
    if (!bundle->shards.empty()) start = bundle->shards.front();
    std::vector<int> files;
    for (const std::string& name : start.parts()) files.push_back(bundle->parts.at(name)->fd());
    script.connection.Send(response, files);
    script.started = true;
  }
  // A process that waits after its last snapshot must not go on to the next step.
  v1::Invitation invitation = orders.invitation();
  invitation.set_exit(assignment.stop_signal() != 0);
  if (Same(script.invitation, invitation)) return;
  script.invitation = *response.mutable_invitation() = invitation;
  script.connection.Send(response);
}

std::vector<int> Keeper::Descriptors() const {
  std::vector<int> descriptors{listener_.get(), wake_->get()};
  for (const Script& script : scripts_) {
    if (script.connection.open()) descriptors.push_back(script.connection.fd());
  }
  return descriptors;
}

std::vector<v1::SnapshotReport> Keeper::Reports() const {
  std::map<std::string, v1::SnapshotReport> by_job;
  for (const auto& [id, job] : jobs_) {
    v1::SnapshotReport& report = by_job[id] = job.snapshots.Report();
    if (server_.ok()) {
      *report.mutable_peer() = (*server_)->peer();
    } else {
      report.add_warnings(ValidUtf8(server_.status().message()));
    }
  }
  for (const Script& script : scripts_) {
    if (const auto found = assignments_.find(script.status.trainer()); found != assignments_.end())
      *by_job[found->second.job()].add_scripts() = script.status;
  }
  std::vector<v1::SnapshotReport> reports;
  for (auto& [id, report] : by_job) reports.emplace_back(std::move(report)).set_job(id);
  return reports;
}

bool Keeper::needed() const {
  return std::ranges::any_of(jobs_, [](const auto& entry) {
    return !entry.second.unused_since && entry.second.snapshots.orders().needed();
  });
}

}  // namespace lockstep::snapshots
