#include "coordinator/core/scheduling/preemption.h"

#include <algorithm>
#include <ranges>
#include <tuple>

namespace lockstep::coordinator {
namespace {

using Leavers = std::vector<const Trainer*>;

// Counts the slots that the winner could use if some trainers left.
class Yield {
 public:
  Yield(const Job& winner, int needed, std::map<WorkerId, int> vacant)
      : winner_(winner), missing_(needed), vacant_(std::move(vacant)) {
    for (const auto& [worker, slots] : vacant_) missing_ -= winner.Usable(slots);
  }

  bool enough() const { return missing_ <= 0; }
  void Add(std::span<const Trainer* const> leavers) { Change(leavers, 1); }

  // Takes them out again if they make no difference, and returns whether it did.
  bool Spare(std::span<const Trainer* const> leavers) {
    Change(leavers, -1);
    if (enough()) return true;
    Add(leavers);
    return false;
  }

  // The job's trainers whose slots would be of use. Those that train come last, and whole nodes go
  // together.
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
      return std::tuple(trainer->record.member() && winner_.PerNode() == 0, -vacant_.at(worker),
                        order.at(worker));
    });
    return found;
  }

 private:
  void Change(std::span<const Trainer* const> leavers, int amount) {
    for (const Trainer* leaver : leavers) {
      int& slots = vacant_.at(leaver->worker);
      missing_ -= winner_.Usable(slots + amount) - winner_.Usable(slots);
      slots += amount;
    }
  }

  const Job& winner_;
  int missing_;
  std::map<WorkerId, int> vacant_;
};

struct Victim {
  Job* job;
  // What it loses by shrinking, and beyond that by being suspended.
  Leavers surplus;
  Leavers rest;
  bool suspended = false;
};

}  // namespace

std::optional<std::vector<Job*>> Preempt(const Job& winner, int needed,
                                         std::map<WorkerId, int> vacant, std::span<Job* const> jobs,
                                         absl::Time now) {
  Yield yield(winner, needed, std::move(vacant));
  std::vector<Victim> victims;
  for (Job* job : std::views::reverse(jobs)) {
    if (!job->trainers().empty() && (winner.MayShrink(*job, now) || winner.MaySuspend(*job, now)))
      victims.push_back({job});
  }
  std::ranges::stable_sort(victims, {},
                           [&](const Victim& victim) { return victim.job->Standing(now); });

  for (Victim& victim : victims) {
    if (yield.enough()) break;
    victim.rest = yield.Candidates(*victim.job);
    if (!winner.MayShrink(*victim.job, now)) continue;
    const auto end =
        victim.rest.begin() + std::clamp<int64_t>(victim.job->Headcount() - victim.job->Least(), 0,
                                                  std::ssize(victim.rest));
    victim.surplus.assign(victim.rest.begin(), end);
    victim.rest.erase(victim.rest.begin(), end);
    yield.Add(victim.surplus);
  }
  for (Victim& victim : victims) {
    victim.suspended = !yield.enough() && winner.MaySuspend(*victim.job, now);
    if (victim.suspended) yield.Add(victim.rest);
  }
  if (!yield.enough()) return std::nullopt;

  // The last to be chosen may have made earlier choices needless.
  for (Victim& victim : std::views::reverse(victims)) {
    if (victim.suspended && yield.Spare(victim.rest)) victim.suspended = false;
  }
  std::vector<Job*> losers;
  for (const Victim& victim : std::views::reverse(victims)) {
    std::vector<TrainerId> leavers;
    for (const Trainer* trainer : std::views::reverse(victim.surplus)) {
      if (!victim.suspended && !yield.Spare({&trainer, 1})) leavers.push_back(trainer->id);
    }
    if (victim.suspended) victim.job->Suspend(winner, now);
    if (!leavers.empty()) victim.job->Shrink(leavers, winner, now);
    if (victim.suspended || !leavers.empty()) losers.push_back(victim.job);
  }
  return losers;
}

}  // namespace lockstep::coordinator
