#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/net/address.h"
#include "coordinator/core/cluster.h"
#include "coordinator/server/authorizer.h"
#include "coordinator/server/stream.h"
#include "coordinator/storage/database.h"

namespace lockstep::coordinator {

using WorkerOutlet = std::shared_ptr<Outlet<v1::AttachWorkerResponse>>;
using TrainerOutlet = std::shared_ptr<Outlet<v1::AttachTrainerResponse>>;

// The open streams of workers and trainers. It passes on what they say, and tells each its orders
// when those have changed: a heartbeat gets no answer, unless it renews a lease. Not thread-safe.
class Peers {
 public:
  explicit Peers(const Authorizer& gate) : authorizer_(gate) {}

  // See NodeLease.
  void SetOwnAddress(Address own) { own_address_ = std::move(own); }

  // Without a request, the stream has ended.
  void Hear(const WorkerOutlet& outlet, std::optional<v1::AttachWorkerRequest> request,
            Cluster& cluster, absl::Time now);
  void Hear(const TrainerOutlet& outlet, const std::optional<v1::AttachTrainerRequest>& request,
            Cluster& cluster, absl::Time now);
  // The output that has been heard. The next Answer() acknowledges it.
  std::vector<Database::JobLine> TakeLines() { return std::exchange(lines_, {}); }

  // Call it once the round's `effects` are stored.
  void Answer(Cluster& cluster, const Cluster::Effects& effects, absl::Time now);
  void CloseAll(const absl::Status& status);

 private:
  struct Peer {
    JobId job;
    std::string id;
    // Requests since the last round.
    int heard = 0;
    // Its last orders, serialized and without the counts that only rise; and those.
    std::optional<std::string> orders;
    int64_t acknowledged = 0;
    absl::Time answered_at;
    bool draining = false;
    int64_t clock_ms = 0;
  };

  template <typename Outlet>
  struct Streams {
    // Null if a newer stream has replaced this one.
    Peer* Admit(const Outlet& outlet, const JobId& job, const std::string& id);
    // The peer, if this was its newest stream.
    std::optional<Peer> End(const Outlet& outlet);

    std::unordered_map<Outlet, Peer> peers;
    std::map<std::pair<JobId, std::string>, Outlet> newest;
  };

  void AnswerTrainers(Cluster& cluster, const std::set<JobId>& reordered, absl::Time now);
  void AnswerWorkers(const Cluster& cluster, bool reordered);

  const Authorizer& authorizer_;
  Address own_address_;
  Streams<WorkerOutlet> workers_;
  Streams<TrainerOutlet> trainers_;
  // By the worker's id.
  std::map<WorkerId, v1::AttachWorkerResponse> worker_orders_;
  std::map<WorkerId, int64_t> output_heard_;
  std::vector<Database::JobLine> lines_;
};

}  // namespace lockstep::coordinator
