#pragma once

#include <utility>

#include <absl/status/status.h>

#include "common/job/assignment.h"
#include "lockstep/v1/job.pb.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep::daemon {

// An OwnJob is the job as this node's own command line gives it, in a launch. It keeps the
// coordinator from deciding anything but when the trainers run, and with which ranks. The class is
// an immutable value.
class OwnJob {
 public:
  explicit OwnJob(v1::JobSpec spec) : spec_(std::move(spec)), common_(AssignmentFromSpec(spec_)) {}

  // Replaces each command, environment and folder in `orders` by this node's own. Fails if what is
  // taken over from them is not a plain number, id or address.
  absl::Status Impose(v1::AttachWorkerResponse& orders) const;

 private:
  absl::Status Impose(v1::Assignment& assignment) const;

  v1::JobSpec spec_;
  v1::Assignment common_;
};

}  // namespace lockstep::daemon
