#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "coordinator/core/job/job.h"
#include "coordinator/core/node.h"

namespace lockstep::coordinator {

inline constexpr size_t kMaxUnfinishedJobs = 1000;
inline constexpr size_t kFinishedJobsKept = 1000;
inline constexpr size_t kMaxNodes = 10'000;

// The jobs, the nodes, and which job runs where. It does no I/O and reads no clock: the caller
// feeds it what was heard, calls Advance(), stores the changes, and only then sends the orders.
// Not thread-safe.
class Cluster {
 public:
  struct Effects {
    std::vector<JobChanges> changes;
    // The jobs whose trainers may have new orders.
    std::vector<JobId> jobs_with_new_orders;
    // Finished jobs that are now too old to be remembered.
    std::vector<JobId> forgotten;
    // Workers may have new orders if this is set, or if any job's record has changed.
    bool nodes_changed = false;
  };

  Cluster(const Timeouts& timeouts, absl::Time now) : timeouts_(timeouts), last_advance_(now) {}

  // Takes up a stored job. Call it for the oldest first.
  void LoadJob(JobRecord record, ProgressRecord progress, absl::Time now);
  // `id` must be new. Returns it, or the id of the job that the same request has already made.
  // Only such a repeat gets past an error in `room`.
  absl::StatusOr<JobId> Submit(const JobId& id, const v1::SubmitJobRequest& request, absl::Time now,
                               const absl::Status& room = absl::OkStatus());

  // The job with this id, or null.
  Job* FindJob(const JobId& id);
  // The job with this id, or else the newest with this name.
  absl::StatusOr<Job*> ResolveJob(const std::string& id_or_name);

  absl::Status OnWorkerRequest(const v1::AttachWorkerRequest& request, absl::Time now);
  void OnWorkerDisconnect(const WorkerId& worker);
  // See JobService.DrainNode.
  absl::Status DrainNode(const std::string& name, bool undo);

  // Has the next Advance() forget the job that ended first, unless that is the only one.
  void ForgetOldestJob() { crowded_ = true; }

  // Call it after each batch of news, and several times per heartbeat interval in any case.
  Effects Advance(absl::Time now);

  // The orders of every worker, by its id.
  std::map<WorkerId, v1::AttachWorkerResponse> WorkerOrders() const;
  v1::GetStatusResponse Describe(bool brief = false) const;
  // The time of the last Advance().
  absl::Time now() const { return last_advance_; }

 private:
  std::string UniqueName(const std::string& wanted) const;
  absl::Status CheckFolderIsFree(const v1::JobSpec& spec, const Job* asking) const;
  void WatchNodes(absl::Time now);
  // By the worker's id.
  std::map<WorkerId, int> UsedSlots() const;
  void Inherit(Job& heir) const;
  std::vector<JobId> ForgetOldJobs();

  const Timeouts timeouts_;
  Nodes nodes_;
  std::map<JobId, std::unique_ptr<Job>> jobs_;
  // Both oldest first. A finished job leaves active_ once its end has been handed out.
  std::vector<Job*> history_;
  std::vector<Job*> active_;
  // Those that were gangs at the last Advance().
  std::set<const Job*> gangs_;
  // By job, until it is handed out to be stored.
  std::map<JobId, std::string> new_code_;
  absl::Time last_advance_;
  bool nodes_changed_ = false;
  bool crowded_ = false;
};

}  // namespace lockstep::coordinator
