#include "coordinator/core/job/exchange_version.h"

#include <algorithm>
#include <map>

#include "common/job/kernel_facts.h"

namespace lockstep::coordinator {
namespace {

// An earlier release would refuse the checkpoints of such a job, and so fail it.
bool PinsKernels(const JobRecord& job) {
  return std::ranges::any_of(job.definition().facts(), [](const auto& fact) {
    return fact.first.starts_with(kKernelFactPrefix);
  });
}

}  // namespace

int ExchangeVersionChooser::Choose(std::span<Trainer* const> trainers, const JobRecord& job,
                                   absl::Time now) {
  const int current = job.exchange_version();
  std::map<int, int> counts{{current, 0}};
  for (const Trainer* trainer : trainers) {
    const int version = IsCompatible(*trainer, job) ? current : trainer->record.exchange_version();
    if (trainer->record.node() == followed_node_) return version;
    ++counts[version];
  }
  followed_node_.reset();

  const auto merit = [&](const auto& entry) {
    return std::pair(entry.second, entry.first == current);
  };
  const int commonest = std::ranges::max_element(counts, {}, merit)->first;
  if (commonest >= current) {
    older_leads_since_.reset();
    return commonest;
  }
  if (!older_leads_since_) older_leads_since_ = now;
  return now - *older_leads_since_ >= patience_ && !PinsKernels(job) ? commonest : current;
}

}  // namespace lockstep::coordinator
