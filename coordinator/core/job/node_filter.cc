#include "coordinator/core/job/node_filter.h"

#include <algorithm>

namespace lockstep::coordinator {

bool NodeFilter::Accepts(const WorkerId& worker, const Node& node, absl::Time now) const {
  // A job's trainers cannot mix devices, and a suspended job comes back to the kind that it had.
  const bool has_device = !roster_.empty() || (lifecycle_.suspended() && !roster_.device().empty());
  const std::string& device = has_device ? roster_.device() : spec_.device();
  if (!device.empty() && device != node.device) return false;
  if (spec_.snapshots() && !node.keeps_snapshots) return false;
  for (const auto& [name, value] : spec_.labels()) {
    const auto label = node.labels.find(name);
    if (label == node.labels.end() || label->second != value) return false;
  }
  const auto backoff = backoffs_.find(worker);
  return backoff == backoffs_.end() || now >= backoff->second.until;
}

void NodeFilter::Avoid(const WorkerId& worker, absl::Time now) {
  Backoff& backoff = backoffs_[worker];
  backoff.length = std::max(first_backoff_, 2 * backoff.length);
  backoff.until = now + backoff.length;
}

}  // namespace lockstep::coordinator
