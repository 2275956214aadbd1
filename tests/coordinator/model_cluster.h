#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "coordinator/core/cluster.h"

namespace lockstep::coordinator {

// A ModelCluster runs many jobs on a real Cluster, with model workers and trainers that do as they
// are told. A tick is a second, in which each job that trains makes one step. A job's id is its
// name. It is not thread-safe.
class ModelCluster {
 public:
  struct JobOptions {
    int min = 1;
    int max = min;
    int priority = 0;
    // The job is cancelled after this step.
    int64_t steps = INT64_MAX;
    // This makes the job a script for torchrun.
    std::optional<int> per_node;
    std::string device;
    std::map<std::string, std::string> labels;
  };

  void AddNode(const std::string& name, int slots, const std::string& device = "cpu",
               const std::map<std::string, std::string>& labels = {});
  // The node falls silent, with its trainers.
  void LoseNode(const std::string& name) { workers_.erase(name); }
  // The job's trainers neither act nor send heartbeats.
  void Freeze(const std::string& job, bool frozen) { jobs_.at(job).frozen = frozen; }
  void Submit(const std::string& name, const JobOptions& options);
  void Pass(int ticks);
  void RestartCoordinator();

  Cluster& cluster() { return *cluster_; }
  absl::Time now() const { return now_; }
  v1::JobStatus Status(const std::string& job) {
    return cluster_->FindJob(JobId(job))->Describe(now_);
  }
  // Returns the nodes of the job's trainers, run together, such as "aab".
  std::string Places(const std::string& job);
  // Returns the job's scheduling actions, rollbacks, checkpoints and restores, such as
  // "suspended checkpoint".
  std::string History(const std::string& job) { return jobs_.at(job).history; }

 private:
  struct Model {
    JobOptions options;
    int64_t step = 0;
    bool frozen = false;
    std::string history;
    JobRecord record;
    ProgressRecord progress;
  };

  void Advance();
  void Act(Job& job, Model& model, const std::string& trainer);

  absl::Time now_ = absl::UnixEpoch();
  std::unique_ptr<Cluster> cluster_ = std::make_unique<Cluster>(Timeouts(), now_);
  std::map<std::string, v1::AttachWorkerRequest> workers_;
  std::map<std::string, v1::TrainerStatus> trainers_;
  std::map<std::string, Model> jobs_;
  std::vector<std::string> submitted_;
};

}  // namespace lockstep::coordinator
