#include "coordinator/core/job/in_place/exchange_version.h"

#include <algorithm>
#include <map>

namespace lockstep::coordinator {

int ExchangeVersionChooser::Choose(std::span<const Trainer* const> trainers, int current,
                                   const JobDefinition& definition, absl::Time now) {
  std::map<int, int> counts{{current, 0}};
  for (const Trainer* trainer : trainers) {
    const int version = trainer->record.attached() ? trainer->record.exchange_version() : current;
    if (trainer->record.node() == pinned_node_) return version;
    ++counts[version];
  }
  pinned_node_.reset();

  const auto merit = [&](const auto& entry) {
    return std::pair(entry.second, entry.first == current);
  };
  const int commonest = std::ranges::max_element(counts, {}, merit)->first;
  if (commonest >= current) {
    older_leads_since_.reset();
    return commonest;
  }
  if (!older_leads_since_) older_leads_since_ = now;
  // An earlier release would refuse the checkpoints of a job that pins its kernels, and so fail it.
  return now - *older_leads_since_ >= patience_ && !definition.PinsKernels() ? commonest : current;
}

}  // namespace lockstep::coordinator
