#pragma once

#include <map>

#include <absl/time/time.h>

#include "coordinator/core/job/lifecycle.h"
#include "coordinator/core/job/roster.h"
#include "coordinator/core/node.h"

namespace lockstep::coordinator {

// A NodeFilter says which nodes suit a job: those that have its device and its labels, unless its
// trainers have lately failed there. The Job owns it. It is not thread-safe.
class NodeFilter {
 public:
  // The references must outlive the filter.
  NodeFilter(const v1::JobSpec& spec, const Lifecycle& lifecycle, const Roster& roster,
             absl::Duration first_backoff)
      : spec_(spec), lifecycle_(lifecycle), roster_(roster), first_backoff_(first_backoff) {}

  bool Accepts(const WorkerId& worker, const Node& node, absl::Time now) const;
  // Keeps the job off a node for a while, and for twice as long each time. This is not stored.
  void Avoid(const WorkerId& worker, absl::Time now);
  bool WasAvoided(const WorkerId& worker) const { return backoffs_.contains(worker); }

 private:
  struct Backoff {
    absl::Time until;
    absl::Duration length;
  };

  const v1::JobSpec& spec_;
  const Lifecycle& lifecycle_;
  const Roster& roster_;
  const absl::Duration first_backoff_;
  std::map<WorkerId, Backoff> backoffs_;
};

}  // namespace lockstep::coordinator
