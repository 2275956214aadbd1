#include "worker/step/indexed_feed.h"

#include <algorithm>
#include <utility>

#include <absl/strings/numbers.h>

#include "worker/runtime/activity.h"

namespace lockstep::engine {
namespace {

// Returns how the job that wrote the checkpoint has cut its epochs into steps. A fingerprint that
// lacks an entry is refused, so `own` only has to give some valid value then.
Batching BatchingOf(const checkpoint::Manifest& saved, const Batching& own) {
  const auto number = [&](const char* name, int64_t otherwise) {
    const auto found = saved.definition.find(name);
    int64_t value = 0;
    return found != saved.definition.end() && absl::SimpleAtoi(found->second, &value) && value > 0
               ? value
               : otherwise;
  };
  const auto has = [&](const char* name, std::string_view value) {
    const auto found = saved.definition.find(name);
    return found != saved.definition.end() && found->second == value;
  };
  // Without an order, an entry "epoch_size" is one of a C++ program's own.
  const int64_t samples = number("samples", own.samples);
  return {.samples = has("shuffle", kProgramsOrder) ? number("epoch_size", samples) : samples,
          .global_batch = number("global_batch", own.global_batch),
          .drop_last = has("drop_last", "true"),
          .origin = saved.origin};
}

// Returns the step that would leave as much of the epoch, had the run always been cut as it is now.
int64_t EquivalentStep(const Batching& batching, int64_t epoch, int64_t step) {
  return ((epoch + 1) * batching.steps_per_epoch()) - (batching.StepsBefore(epoch + 1) - step);
}

JobPlan PlanOf(const Batching& batching, int64_t epochs, std::optional<int64_t> max_steps) {
  const v1::Origin& origin = batching.origin;
  const int64_t by_epochs =
      epochs > origin.epoch() ? batching.StepsBefore(epochs) : origin.epoch_step();
  const int64_t steps = std::min(by_epochs, max_steps.value_or(by_epochs));
  return {.total_steps = steps,
          .last_epoch = std::min(epochs - 1, batching.EpochOf(steps)),
          .shuffle_version = batching.ShuffleVersionOfNewRun(),
          .ends_epoch =
              [batching](const checkpoint::Checkpoint& saved) {
                return saved.manifest.step == batching.StepsBefore(saved.manifest.epoch + 1);
              },
          .origin = origin};
}

}  // namespace

JobPlan IndexedFeed::Plan(int64_t epochs, std::optional<int64_t> max_steps) {
  JobPlan plan = PlanOf(job_, epochs, max_steps);
  plan.going_on_from = [job = job_, epochs, max_steps](const checkpoint::Manifest& saved) {
    const Batching earlier = BatchingOf(saved, job);
    Batching batching = job;
    batching.origin = job.OriginAfter(earlier, saved.epoch, saved.step);
    JobPlan moved = PlanOf(batching, epochs, max_steps);
    const int64_t before = EquivalentStep(earlier, saved.epoch, saved.step);
    if (before > 0 && moved.total_steps == batching.StepsBefore(epochs)) {
      moved.stretch = static_cast<double>(EquivalentStep(batching, saved.epoch, saved.step)) /
                      static_cast<double>(before);
    }
    return moved;
  };
  return plan;
}

void IndexedFeed::BeginEpoch(int64_t epoch) {
  epoch_ = epoch;
  batching_ = job_.OfEpoch(epoch);
  before_offsets_ = job_.StepsBefore(epoch);
  ShareLastStep();
  batches_.reset();
  order_.reset();
}

EpochOrder& IndexedFeed::Order() {
  if (!order_) order_.emplace(batching_, epoch_);
  return *order_;
}

std::optional<LoadedBatch> IndexedFeed::LoadTinyForWarmUp() {
  if (!job_.recut || job_.micro_batch <= 2 || !job_.IsWhole(0)) return std::nullopt;
  return LoadFirst({.micro_batches = job_.global_batch / 2});
}

// Loads the smallest micro-batch of the epoch's first step, also if that lies before the origin.
LoadedBatch IndexedFeed::LoadFirst(StepCut cut) {
  batches_.reset();
  EpochOrder order = batching_.first_position == 0 ? Order() : EpochOrder(job_, epoch_);
  std::optional selection(order.MicroBatch(0, cut, job_.IsWhole(0) ? cut.micro_batches - 1 : 0));
  return data_
      .Open([selection = std::move(selection)]() mutable {
        return std::exchange(selection, std::nullopt);
      })
      ->Next();
}

void IndexedFeed::JoinGeneration(int rank, int trainers) {
  rank_ = rank;
  balancer_ = MicroBatchBalancer(batching_.sizes().CutFor(trainers), trainers);
  ShareLastStep();
  NoteShare(balancer_.assignment().ShareOf(rank_).size(), 0);
}

void IndexedFeed::ShareLastStep() {
  const int trainers = balancer_.assignment().trainers();
  short_step_assignment_ = Assignment::Even(
      batching_.CutOf(batching_.steps_per_epoch() - 1, trainers).micro_batches, trainers);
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
