#include "coordinator/server/peers.h"

#include <algorithm>

#include "common/base/messages.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace lockstep::coordinator {
namespace {

// A trainer that does not lead only learns what is recorded so that it can forget it. All of them
// together are told so about this often per second, and none more than once.
constexpr size_t kNoticesPerSecond = 200;
constexpr size_t kLongestLine = 1U << 20U;

}  // namespace

template <typename Outlet>
Peers::Peer* Peers::Streams<Outlet>::Admit(const Outlet& outlet, const JobId& job,
                                           const std::string& id) {
  const auto [entry, is_new] = peers.try_emplace(outlet);
  Peer& peer = entry->second;
  if (is_new) {
    peer.job = job;
    peer.id = id;
    if (const Outlet older = std::exchange(newest[{job, id}], outlet)) {
      peers.at(older).id.clear();
      older->Close(absl::AbortedError("a newer stream has replaced this one"));
    }
  }
  if (peer.id.empty() || peer.job != job || peer.id != id) {
    outlet->Close(BadInput("all requests of a stream need the same id"));
    return nullptr;
  }
  ++peer.heard;
  return &peer;
}

template <typename Outlet>
std::optional<Peers::Peer> Peers::Streams<Outlet>::End(const Outlet& outlet) {
  auto ended = peers.extract(outlet);
  if (ended.empty()) return std::nullopt;
  const auto found = newest.find(std::pair(ended.mapped().job, ended.mapped().id));
  if (found == newest.end() || found->second != outlet) return std::nullopt;
  newest.erase(found);
  return std::move(ended.mapped());
}

void Peers::Hear(const WorkerOutlet& outlet, std::optional<v1::AttachWorkerRequest> request,
                 Cluster& cluster, absl::Time now) {
  if (!request) {
    if (const std::optional<Peer> peer = workers_.End(outlet))
      cluster.OnWorkerDisconnect(WorkerId(peer->id));
    return;
  }
  Peer* peer = workers_.Admit(outlet, JobId(), request->worker());
  if (peer == nullptr) return;
  if (const absl::Status status = cluster.OnWorkerRequest(*request, now); !status.ok())
    return outlet->Close(status);
  peer->draining = request->draining();
  peer->clock_ms = request->clock_ms();
  int64_t& heard = output_heard_[WorkerId(request->worker())];
  for (v1::OutputLine& output : *request->mutable_output()) {
    if (output.seq() <= heard) continue;
    heard = output.seq();
    if (cluster.FindJob(JobId(output.job())) == nullptr) continue;
    v1::LogLine& line = lines_
                            .emplace_back(Database::JobLine{.job = JobId(output.job()),
                                                            .worker = WorkerId(request->worker()),
                                                            .worker_seq = output.seq()})
                            .line;
    line.set_time(output.time());
    line.set_node(request->name());
    line.set_rank(output.rank());
    line.set_stream(output.from_stderr() ? "stderr" : "stdout");
    if (output.text().size() > kLongestLine) output.mutable_text()->resize(kLongestLine);
    line.set_text(std::move(*output.mutable_text()));
  }
}

void Peers::Hear(const TrainerOutlet& outlet,
                 const std::optional<v1::AttachTrainerRequest>& request, Cluster& cluster,
                 absl::Time now) {
  if (!request) {
    const std::optional<Peer> peer = trainers_.End(outlet);
    if (Job* job = peer ? cluster.FindJob(peer->job) : nullptr)
      job->OnTrainerDisconnect(TrainerId(peer->id));
    return;
  }
  if (trainers_.Admit(outlet, JobId(request->job()), request->trainer()) == nullptr) return;
  if (Job* job = cluster.FindJob(JobId(request->job()))) job->OnTrainerRequest(*request, now);
}

void Peers::Answer(Cluster& cluster, const Cluster::Effects& effects, absl::Time now) {
  AnswerTrainers(cluster,
                 {effects.jobs_with_new_orders.begin(), effects.jobs_with_new_orders.end()}, now);
  AnswerWorkers(cluster, effects.nodes_changed ||
                             std::ranges::any_of(effects.changes, [](const JobChanges& job) {
                               return job.record.has_value();
                             }));
}

void Peers::AnswerTrainers(Cluster& cluster, const std::set<JobId>& reordered, absl::Time now) {
  const absl::Duration between_notices =
      absl::Seconds(1 + (trainers_.peers.size() / kNoticesPerSecond));
  for (auto& [outlet, peer] : trainers_.peers) {
    const int heard = std::exchange(peer.heard, 0);
    if (peer.id.empty() || (heard == 0 && !reordered.contains(peer.job))) continue;
    if (heard > 0) outlet->Release(heard);
    const Job* job = cluster.FindJob(peer.job);
    std::optional<v1::TrainerOrders> orders;
    if (job == nullptr) orders.emplace().set_dismissed(true);
    if (job != nullptr) orders = job->OrdersFor(TrainerId(peer.id));
    if (!orders) continue;

    const int64_t step = orders->recorded_step();
    std::unique_ptr<v1::CallKey> log(orders->leads() ? nullptr : orders->release_recorded_log());
    orders->clear_recorded_step();
    std::string bytes = SortedBytes(*orders);
    const bool notice_due =
        step != peer.acknowledged && (orders->leads() || now > peer.answered_at + between_notices);
    if (bytes == peer.orders && !notice_due) continue;
    peer.orders = std::move(bytes);
    peer.acknowledged = step;
    peer.answered_at = now;
    orders->set_recorded_step(step);
    if (log != nullptr) orders->set_allocated_recorded_log(log.release());
    v1::AttachTrainerResponse response;
    *response.mutable_orders() = *std::move(orders);
    outlet->Send(std::move(response));
  }
}

void Peers::AnswerWorkers(const Cluster& cluster, bool reordered) {
  if (reordered) {
    worker_orders_ = cluster.WorkerOrders();
    std::erase_if(output_heard_,
                  [&](const auto& entry) { return !worker_orders_.contains(entry.first); });
  }
  std::map<std::string, std::string> tokens;
  for (auto& [outlet, peer] : workers_.peers) {
    const int heard = std::exchange(peer.heard, 0);
    if (heard > 0) outlet->Release(heard);
    const auto orders =
        heard > 0 || reordered ? worker_orders_.find(WorkerId(peer.id)) : worker_orders_.end();
    if (orders == worker_orders_.end()) continue;
    const int64_t stored = output_heard_[WorkerId(peer.id)];
    const bool renews = orders->second.has_lease() && peer.clock_ms > 0;
    bool has_news = std::exchange(peer.acknowledged, stored) != stored ||
                    (heard > 0 && (peer.draining || renews));
    if (reordered || !peer.orders) {
      std::string bytes = SortedBytes(orders->second);
      has_news = has_news || bytes != peer.orders;
      peer.orders = std::move(bytes);
    }
    if (!has_news) continue;
    v1::AttachWorkerResponse response = orders->second;
    response.set_stored_output(stored);
    if (response.has_lease()) {
      v1::NodeLease& lease = *response.mutable_lease();
      lease.set_start_ms(peer.clock_ms);
      lease.set_host(ValidUtf8(own_address_.host));
      lease.set_port(own_address_.port);
    }
    for (v1::Assignment& assignment : *response.mutable_assignments()) {
      std::string& token = tokens[assignment.job()];
      if (token.empty()) token = authorizer_.TrainerToken(assignment.job());
      assignment.set_token(token);
    }
    outlet->Send(std::move(response));
  }
}

void Peers::CloseAll(const absl::Status& status) {
  for (const auto& [outlet, peer] : workers_.peers) outlet->Close(status);
  for (const auto& [outlet, peer] : trainers_.peers) outlet->Close(status);
  workers_ = {};
  trainers_ = {};
  output_heard_.clear();
  lines_.clear();
}

}  // namespace lockstep::coordinator
