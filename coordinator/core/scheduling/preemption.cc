#include "coordinator/core/scheduling/preemption.h"

#include <algorithm>
#include <ranges>
#include <tuple>

namespace lockstep::coordinator {
namespace {

using Leavers = std::vector<const Trainer*>;

// A SlotCount counts the slots that the winner could use if some trainers left.
class SlotCount {
 public:
  SlotCount(const Job& winner, int needed, std::map<WorkerId, int> vacant)
      : per_node_(winner.PerNode()), missing_(needed), vacant_(std::move(vacant)) {
    for (const auto& [worker, slots] : vacant_) missing_ -= UsableSlots(slots, per_node_);
  }

  bool enough() const { return missing_ <= 0; }
  void Add(std::span<const Trainer* const> leavers) { Change(leavers, 1); }

  // Takes the leavers out again if the rest are enough, and returns whether it did.
  bool RemoveIfNeedless(std::span<const Trainer* const> leavers) {
    Change(leavers, -1);
    if (enough()) return true;
    Add(leavers);
    return false;
  }

  // Returns the job's trainers whose slots would be of use. Members come last, and the trainers of
  // a node come together.
  Leavers Candidates(const Job& job) const {
    Leavers found;
    for (const auto& [id, trainer] : std::views::reverse(job.trainers())) {
      if (!trainer.lost() && !job.IsVacating(trainer) && vacant_.contains(trainer.worker))
        found.push_back(&trainer);
    }
    std::map<WorkerId, size_t> order;
    for (const Trainer* trainer : found) order.try_emplace(trainer->worker, order.size());
    std::ranges::stable_sort(found, {}, [&](const Trainer* trainer) {
      const WorkerId& worker = trainer->worker;
      return std::tuple(trainer->record.member() && per_node_ == 0, -vacant_.at(worker),
                        order.at(worker));
    });
    return found;
  }

 private:
  void Change(std::span<const Trainer* const> leavers, int amount) {
    for (const Trainer* leaver : leavers) {
      int& slots = vacant_.at(leaver->worker);
      missing_ -= UsableSlots(slots + amount, per_node_) - UsableSlots(slots, per_node_);
      slots += amount;
    }
  }

  const int per_node_;
  int missing_;
  std::map<WorkerId, int> vacant_;
};

struct Victim {
  Job* job;
  // The job loses `surplus` by shrinking, and `rest` as well by being suspended.
  Leavers surplus;
  Leavers rest;
  bool suspended = false;
};

}  // namespace

std::optional<std::vector<Job*>> Preempt(const Job& winner, int needed,
                                         std::map<WorkerId, int> vacant, std::span<Job* const> jobs,
                                         absl::Time now) {
  SlotCount count(winner, needed, std::move(vacant));
  const auto may_suspend = [&](const Job& job) {
    return winner.queue_entry().MaySuspend(job.queue_entry(), now);
  };
  std::vector<Victim> victims;
  for (Job* job : std::views::reverse(jobs)) {
    if (!job->trainers().empty() && (job->MayBeShrunkBy(winner, now) || may_suspend(*job)))
      victims.push_back({job});
  }
  std::ranges::stable_sort(victims, {}, [&](const Victim& victim) {
    return victim.job->queue_entry().PreemptionThreshold(now);
  });

  for (Victim& victim : victims) {
    if (count.enough()) break;
    victim.rest = count.Candidates(*victim.job);
    if (!victim.job->MayBeShrunkBy(winner, now)) continue;
    const int surplus = victim.job->roster().Headcount() - victim.job->SlotDemand().minimum;
    const auto end = victim.rest.begin() + std::clamp<int64_t>(surplus, 0, std::ssize(victim.rest));
    victim.surplus.assign(victim.rest.begin(), end);
    victim.rest.erase(victim.rest.begin(), end);
    count.Add(victim.surplus);
  }
  for (Victim& victim : victims) {
    victim.suspended = !count.enough() && may_suspend(*victim.job);
    if (victim.suspended) count.Add(victim.rest);
  }
  if (!count.enough()) return std::nullopt;

  // The last victim to be chosen may have made earlier choices needless.
  for (Victim& victim : std::views::reverse(victims)) {
    if (victim.suspended && count.RemoveIfNeedless(victim.rest)) victim.suspended = false;
  }
  std::vector<Job*> losers;
  for (const Victim& victim : std::views::reverse(victims)) {
    std::vector<TrainerId> leavers;
    for (const Trainer* trainer : std::views::reverse(victim.surplus)) {
      if (!victim.suspended && !count.RemoveIfNeedless({&trainer, 1}))
        leavers.push_back(trainer->id);
    }
    if (victim.suspended) victim.job->Suspend(winner, now);
    if (!leavers.empty()) victim.job->Shrink(leavers, winner, now);
    if (victim.suspended || !leavers.empty()) losers.push_back(victim.job);
  }
  return losers;
}

}  // namespace lockstep::coordinator
