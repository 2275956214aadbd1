#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "coordinator/core/cluster.h"

namespace lockstep::coordinator {

// A Scenario plays the workers and trainers of one job against a real Cluster, on a clock of its
// own. Each method is one thing that happens, after which the cluster advances. Trainers are
// numbered in the order of their placement, from 1. It is not thread-safe.
class Scenario {
 public:
  static inline const JobId kJob{"job"};

  Scenario();

  void AddNode(const std::string& name, int slots, const std::string& device = "cpu");
  void DrainNode(const std::string& name);
  void Submit(int min, int max, std::optional<double> connect_timeout = std::nullopt);
  // Time passes. Everyone who is not silent sends heartbeats.
  void Pass(absl::Duration time);
  void Silence(int trainer) { silent_.insert(Id(trainer)); }
  void SilenceNode(const std::string& name) { silent_nodes_.insert(name); }
  void Wake() {
    silent_.clear();
    silent_nodes_.clear();
  }
  // A new coordinator starts from what was stored, and everyone reattaches.
  void RestartCoordinator();
  // The coordinator stands still.
  void Stall(absl::Duration time);

  void Report(int trainer, const std::function<void(v1::TrainerStatus&)>& change);
  // The trainer starts and warms up, and restores the state if it is told to.
  void Arrive(int trainer);
  // All trainers arrive and join the first generation.
  void StartAll();
  void JoinGeneration(int trainer);
  void Halt(int trainer, int64_t step, const std::string& group_error = "");
  void ReachBarrier(int trainer, int64_t step, const std::string& hash = "same");
  void ReportSteps(int trainer, int64_t generation, int64_t first, int64_t last,
                   double first_time = 0);
  void ReachEnd(int trainer, int64_t step);
  // From now on the trainer's heartbeats say that it waits for its peers.
  void BlockInCollective(int trainer) { Begin(trainer, v1::ACTIVITY_REDUCING); }
  // The trainer's heartbeats show one advance, to this activity.
  void Begin(int trainer, v1::Activity activity);
  // Returns the definition that the trainer sends, for a test to change.
  v1::Definition& DefinitionOf(int trainer) { return definitions_[Id(trainer)]; }
  // The owner writes a checkpoint under its lease.
  void WriteCheckpoint(int trainer, int64_t step, const std::string& error = "");
  // The owner marks and prunes checkpoints until it has nothing left to do.
  void MarkAndPrune(int trainer);
  void Exit(int trainer, int signal, int code = 0);
  void Advance();

  Cluster& cluster() { return *cluster_; }
  Job& job() { return *cluster_->FindJob(kJob); }
  absl::Time now() const { return now_; }
  v1::TrainerOrders Orders(int trainer) { return job().OrdersFor(Id(trainer)).value(); }
  std::vector<v1::Event> Events(v1::Event::KindCase kind) const;
  static TrainerId Id(int trainer);

 private:
  void Send(const TrainerId& id, const std::vector<v1::Event>& steps = {});
  void SendHeartbeats();

  absl::Time now_ = absl::UnixEpoch();
  std::unique_ptr<Cluster> cluster_;
  std::map<std::string, v1::AttachWorkerRequest> workers_;
  std::map<TrainerId, v1::TrainerStatus> trainers_;
  std::set<TrainerId> silent_;
  std::set<std::string> silent_nodes_;
  std::map<TrainerId, v1::Pulse> heartbeats_;
  std::map<TrainerId, v1::Definition> definitions_;
  JobRecord stored_record_;
  ProgressRecord stored_progress_;
  std::vector<v1::Event> events_;
};

}  // namespace lockstep::coordinator
