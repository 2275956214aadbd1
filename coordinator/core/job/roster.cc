#include "coordinator/core/job/roster.h"

#include <algorithm>

#include <absl/log/check.h>
#include <absl/strings/str_format.h>

namespace lockstep::coordinator {

Roster::Roster(const JobRecord& stored, absl::Time now)
    : job_(stored.id()), placed_(stored.trainers_placed()), device_(stored.device()) {
  for (const TrainerRecord& trainer : stored.trainers())
    trainers_.try_emplace(TrainerId(trainer.id()), trainer, now);
}

void Roster::Save(JobRecord& record) const {
  record.set_trainers_placed(placed_);
  record.set_device(device_);
}

Trainer& Roster::Add(const WorkerId& worker, const Node& node, int slot, int rank, absl::Time now) {
  device_ = node.device;
  const TrainerId id(absl::StrFormat("%v.%08d", job_, ++placed_));
  TrainerRecord record;
  record.set_id(id.str());
  record.set_worker(worker.str());
  record.set_node(node.name);
  record.set_slot(slot);
  record.set_rank(rank);
  const auto [entry, is_new] = trainers_.try_emplace(id, std::move(record), now);
  CHECK(is_new) << "an old process could speak for the new trainer " << id;
  return entry->second;
}

void Roster::EraseIf(Filter filter) {
  std::erase_if(trainers_, [&](const auto& entry) { return filter(entry.second); });
}

Trainer* Roster::Find(const TrainerId& id) {
  const auto found = trainers_.find(id);
  return found == trainers_.end() ? nullptr : &found->second;
}

std::vector<Trainer*> Roster::All() {
  std::vector<Trainer*> all;
  all.reserve(trainers_.size());
  for (auto& [id, trainer] : trainers_) all.push_back(&trainer);
  return all;
}

std::vector<Trainer*> Roster::Live(Filter filter) {
  std::vector<Trainer*> live;
  for (auto& [id, trainer] : trainers_) {
    if (!trainer.lost() && filter(trainer)) live.push_back(&trainer);
  }
  return live;
}

bool Roster::AnyLive(Filter filter) const {
  return std::ranges::any_of(
      trainers_, [&](const auto& entry) { return !entry.second.lost() && filter(entry.second); });
}

std::vector<Trainer*> Roster::Members() {
  return Live([](const Trainer& trainer) { return trainer.record.member(); });
}

int Roster::Headcount() const {
  return static_cast<int>(std::ranges::count_if(
      trainers_, [](const auto& entry) { return !entry.second.lost() && !entry.second.leaving; }));
}

void Roster::RestartDeadlines(absl::Time now) {
  for (auto& [id, trainer] : trainers_) {
    trainer.last_heard = now;
    trainer.hang_detector.RestartClock(now);
    if (trainer.lost()) trainer.lost_at = now;
  }
}

}  // namespace lockstep::coordinator
