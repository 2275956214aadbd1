#include "coordinator/core/job/in_place/evaluations.h"

#include <algorithm>
#include <utility>

#include "common/base/messages.h"
#include "common/job/scores.h"
#include "common/job/steps.h"

namespace lockstep::coordinator {
namespace {

// With this many results, a trainer that starts several epochs late finds the scores that it skips.
constexpr int kRemembered = 64;
// This bounds what a lost trainer wastes, and the size of a status.
constexpr int64_t kLargestShare = 64;
constexpr size_t kPageBytes = 4 << 20;
// Beside the newest evaluation's predictions, so much is kept of earlier ones of the same step.
constexpr size_t kEarlierPredictionBytes = 512 << 20;

}  // namespace

void Evaluations::OnStatus(const TrainerId& trainer, const v1::EvaluationStatus& status,
                           int world_size, absl::Time now) {
  if (Find(status.key()) != nullptr) return;
  if (!open_ || Order(open_->key) < Order(status.key())) {
    open_ = Open{.key = status.key(), .batches = status.batches()};
  }
  Open& open = *open_;
  if (!Same(open.key, status.key())) return;

  for (const v1::BatchResult& result : status.results()) {
    if (result.index() >= 0 && result.index() < open.batches) {
      open.results.try_emplace(result.index(), result);
    }
  }
  if (std::ssize(open.results) >= open.batches) {
    Complete(open, status, now);
    open_.reset();
    return;
  }
  std::vector<int64_t>& share = open.shares[trainer];
  std::erase_if(share, [&](int64_t batch) { return open.results.contains(batch); });
  if (share.empty()) FillShare(open, world_size, share);
}

void Evaluations::FillShare(Open& open, int world_size, std::vector<int64_t>& share) {
  const int64_t left = open.batches - open.next + std::ssize(open.returned);
  const int64_t trainers = std::max(1, world_size);
  const int64_t size = std::clamp<int64_t>(left / (2 * trainers), 1, kLargestShare);
  while (std::ssize(share) < size && (!open.returned.empty() || open.next < open.batches)) {
    if (open.returned.empty()) open.returned.push_back(open.next++);
    if (!open.results.contains(open.returned.back())) share.push_back(open.returned.back());
    open.returned.pop_back();
  }
}

void Evaluations::Complete(Open& open, const v1::EvaluationStatus& status, absl::Time now) {
  ScoreSum sum;
  for (const auto& [index, result] : open.results) sum.Add(result);
  EvaluationRecord& record = *records_.Add();
  *record.mutable_key() = open.key;
  *record.mutable_scores() = sum.Means(status.samples());

  std::erase_if(gathered_, [&](const Gathered& old) { return old.key.step() != open.key.step(); });
  record.set_gathers(std::ranges::any_of(
      open.results, [](const auto& entry) { return !entry.second.predictions().empty(); }));
  if (record.gathers()) {
    Gathered& gathered = gathered_.emplace_back(Gathered{.key = open.key});
    for (auto& [index, result] : open.results) {
      gathered.bytes += result.predictions().size();
      gathered.batches.push_back(std::move(*result.mutable_predictions()));
    }
  }

  v1::EvalEvent& event = *event_log_.Add(now).mutable_eval();
  event.set_name(status.name());
  event.set_step(open.key.step());
  event.set_epoch(open.key.epoch());
  *event.mutable_scores() = record.scores();
  if (records_.size() > kRemembered) records_.DeleteSubrange(0, 1);
  TrimPredictions();
}

void Evaluations::TrimPredictions() {
  std::erase_if(gathered_, [&](const Gathered& old) { return Find(old.key) == nullptr; });
  size_t bytes = 0;
  for (auto index = std::ssize(gathered_) - 2; index >= 0; --index) {
    bytes += gathered_[index].bytes;
    if (bytes > kEarlierPredictionBytes) gathered_.erase(gathered_.begin() + index);
  }
}

void Evaluations::DropPredictions() {
  open_.reset();
  gathered_.clear();
}

void Evaluations::Clear() {
  DropPredictions();
  records_.Clear();
}

void Evaluations::Release(const TrainerId& trainer) {
  if (!open_) return;
  if (const auto share = open_->shares.extract(trainer)) {
    open_->returned.insert(open_->returned.end(), share.mapped().begin(), share.mapped().end());
  }
}

void Evaluations::ContinueFrom(int64_t step) {
  if (open_ && open_->key.step() > step) open_.reset();
  std::erase_if(gathered_, [&](const Gathered& old) { return old.key.step() > step; });
  EraseIf(records_, [&](const EvaluationRecord& record) { return record.key().step() > step; });
}

v1::EvaluationOrders Evaluations::Orders(const TrainerId& trainer,
                                         const v1::EvaluationStatus& status,
                                         bool holds_state) const {
  const v1::CallKey& key = status.key();
  v1::EvaluationOrders orders;
  *orders.mutable_key() = key;
  if (const EvaluationRecord* record = holds_state ? Find(key) : FindForLatecomer(key)) {
    *orders.mutable_scores() = record->scores();
    if (record->gathers()) AddPredictions(record->key(), status, orders);
  } else if (!holds_state || !open_ || !Same(open_->key, key)) {
    orders.set_alone(true);
  } else if (const auto share = open_->shares.find(trainer); share != open_->shares.end()) {
    orders.mutable_share()->Assign(share->second.begin(), share->second.end());
  }
  return orders;
}

void Evaluations::AddPredictions(const v1::CallKey& key, const v1::EvaluationStatus& status,
                                 v1::EvaluationOrders& orders) const {
  const auto found = std::ranges::find_if(
      gathered_, [&](const Gathered& candidate) { return Same(candidate.key, key); });
  if (found == gathered_.end() || std::ssize(found->batches) != status.batches()) {
    orders.set_alone(true);
    return;
  }
  orders.set_predictions_from(status.gathered());
  size_t bytes = 0;
  for (auto next = static_cast<size_t>(status.gathered());
       next < found->batches.size() && bytes < kPageBytes; ++next) {
    orders.add_predictions(found->batches[next]);
    bytes += found->batches[next].size();
  }
}

const EvaluationRecord* Evaluations::Find(const v1::CallKey& key) const {
  for (const EvaluationRecord& record : records_) {
    if (Order(record.key()) == Order(key)) return &record;
  }
  return nullptr;
}

// Without the state, a trainer cannot know at which step an epoch of a stream has begun or ended.
// It makes its calls between the epochs' steps, where the rest of the key is enough.
const EvaluationRecord* Evaluations::FindForLatecomer(const v1::CallKey& key) const {
  if (key.section() == v1::SECTION_STEP_BODY) return Find(key);
  for (const EvaluationRecord& record : records_) {
    const v1::CallKey& made = record.key();
    if (made.epoch() == key.epoch() && made.section() == key.section() &&
        made.call() == key.call()) {
      return &record;
    }
  }
  return nullptr;
}

const v1::Scores* Evaluations::ScoresAfter(int64_t epoch) const {
  for (const EvaluationRecord& record : records_) {
    if (record.key().epoch() == epoch && record.key().section() == v1::SECTION_AFTER_STEPS) {
      return &record.scores();
    }
  }
  return nullptr;
}

}  // namespace lockstep::coordinator
