#pragma once

#include <map>
#include <optional>
#include <string>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "common/base/ids.h"
#include "coordinator/core/node.h"
#include "coordinator/record.pb.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep::coordinator {

// A Launch decides which workers belong to the launch that this coordinator serves, and lets its
// job take up from the job of an earlier coordinator. launch.proto defines the terms.
//
// Nothing here is stored, since a launch's coordinator never starts twice. The Cluster owns this
// object. It is not thread-safe.
class Launch {
 public:
  // Returns whether the host's worker has come, which never happens in an ordinary cluster.
  bool active() const { return host_.has_value(); }

  // Checks a request that has a `launch`. Unavailable asks the worker to try again, and
  // FailedPrecondition refuses it for good.
  absl::Status Admit(const v1::AttachWorkerRequest& request, const Nodes& nodes, bool has_job,
                     absl::Time now);
  // Returns whether another worker, which may have just died, still has this one's rank.
  bool AwaitsRank(const WorkerId& worker) const { return awaiting_since_.contains(worker); }

  // Makes a new job continue the history that the workers have brought. Returns whether there is
  // one.
  bool Continue(JobRecord& job, ProgressRecord& progress) const;
  v1::LaunchHistory HistoryOf(const JobRecord& job, const ProgressRecord& progress) const;

 private:
  struct Host {
    v1::LaunchNode terms;
    std::string device;
    int slots = 0;
  };
  struct Holder {
    WorkerId worker;
    int slots = 0;
  };

  static absl::Status CheckAgainst(const Host& host, const v1::AttachWorkerRequest& request);
  absl::Status ClaimRank(const v1::AttachWorkerRequest& request, const Nodes& nodes, bool has_job,
                         absl::Time now);

  std::optional<Host> host_;
  // With fixed ranks, this says who has each.
  std::map<int, Holder> holders_;
  std::map<WorkerId, absl::Time> awaiting_since_;
  // This is the latest history that a worker had before the job was submitted.
  v1::LaunchHistory earlier_;
};

}  // namespace lockstep::coordinator
