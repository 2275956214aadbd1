#include "worker/step/indexed_feed.h"

#include <algorithm>
#include <utility>

#include "worker/runtime/activity.h"

namespace lockstep::engine {

JobPlan IndexedFeed::Plan(int64_t epochs, std::optional<int64_t> max_steps) const {
  const int64_t per_epoch = batching_.steps_per_epoch();
  int64_t steps = 0;
  if (__builtin_mul_overflow(epochs, per_epoch, &steps)) steps = INT64_MAX;
  steps = std::min(steps, max_steps.value_or(steps));
  return {.total_steps = steps,
          .last_epoch = (steps - 1) / per_epoch,
          .shuffle_version = batching_.ShuffleVersionOfNewRun(),
          .ends_epoch = [per_epoch](const checkpoint::Checkpoint& saved) {
            return saved.manifest.step == (saved.manifest.epoch + 1) * per_epoch;
          }};
}

void IndexedFeed::BeginEpoch(int64_t epoch) {
  epoch_ = epoch;
  batches_.reset();
  order_.reset();
}

EpochOrder& IndexedFeed::Order() {
  if (!order_) order_.emplace(batching_, epoch_);
  return *order_;
}

std::optional<LoadedBatch> IndexedFeed::LoadTinyForWarmUp() {
  if (!batching_.recut || batching_.micro_batch <= 2 || !batching_.IsWhole(0)) return std::nullopt;
  return LoadFirst({.micro_batches = batching_.global_batch / 2});
}

// Loads the smallest micro-batch of the epoch's first step.
LoadedBatch IndexedFeed::LoadFirst(StepCut cut) {
  batches_.reset();
  std::optional selection(
      Order().MicroBatch(0, cut, batching_.IsWhole(0) ? cut.micro_batches - 1 : 0));
  return data_
      .Open([selection = std::move(selection)]() mutable {
        return std::exchange(selection, std::nullopt);
      })
      ->Next();
}

void IndexedFeed::JoinGeneration(int rank, int trainers) {
  rank_ = rank;
  balancer_ = MicroBatchBalancer(batching_.sizes().CutFor(trainers), trainers);
  short_step_assignment_ = Assignment::Even(
      batching_.CutOf(batching_.steps_per_epoch() - 1, trainers).micro_batches, trainers);
  NoteShare(balancer_.assignment().ShareOf(rank_).size(), 0);
}

IndexedFeed::Work IndexedFeed::WorkOf(int64_t offset) const {
  return {batching_.CutOf(offset, balancer_.assignment().trainers()),
          AssignmentOf(offset).ShareOf(rank_)};
}

StepPlan IndexedFeed::Seek(int64_t step) {
  const int64_t offset = OffsetOf(step);
  const Route route{.whole_step = WorkOf(0), .last_step = WorkOf(batching_.steps_per_epoch() - 1)};
  const bool loaded_ahead = batches_ != nullptr && route == route_ && IsAtStartOf(offset);
  route_ = route;
  offset_ = offset;
  loaded_ = 0;
  if (!loaded_ahead) Open(offset);
  return {.cut = WorkOf(offset).cut,
          .assignment = AssignmentOf(offset),
          .samples = batching_.StepSize(offset),
          .typical = loaded_ahead && batching_.IsWhole(offset)};
}

bool IndexedFeed::IsAtStartOf(int64_t offset) const {
  if (offset == offset_) return loaded_ == 0;
  return offset == offset_ + 1 && loaded_ == route_.whole_step.share.size();
}

// The sampler runs through this trainer's micro-batches from `offset` to the end of the epoch.
void IndexedFeed::Open(int64_t offset) {
  batches_.reset();
  batches_ =
      data_.Open([steps = batching_.steps_per_epoch(), order = Order(), route = route_,
                  offset = offset - 1, left = Work{}]() mutable -> std::optional<BatchIndices> {
        while (left.share.empty()) {
          if (++offset >= steps) return std::nullopt;
          left = offset + 1 < steps ? route.whole_step : route.last_step;
          // An epoch may have billions of steps, so a trainer without a share skips to the last
          // one.
          if (left.share.empty()) offset = std::max(offset, steps - 2);
        }
        return order.MicroBatch(offset, left.cut, left.share.begin++);
      });
}

LoadedBatch IndexedFeed::Next() {
  ++loaded_;
  return batches_->Next();
}

void IndexedFeed::Prefetch() {
  if (batches_ != nullptr) batches_->Prefetch();
}

bool IndexedFeed::OnReduced(int64_t /*step*/, const StepTotals& totals) {
  timings_ = totals.timings;
  return true;
}

// The assignment changes only between two steps, since a step's passes share its micro-batches.
void IndexedFeed::Commit() {
  balancer_.Learn(timings_);
  NoteShare(balancer_.assignment().ShareOf(rank_).size(), balancer_.SpeedOf(rank_));
}

}  // namespace lockstep::engine
