#include "worker/engine/stepper.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <c10/core/GradMode.h>

#include "common/status.h"
#include "worker/engine/control.h"

namespace lockstep::engine {

namespace {

// After a weight of 0, this many steps read their weights at once. A job that often has such a
// micro-batch would otherwise compute most steps twice.
constexpr int64_t kWarySteps = 100;

}  // namespace

Stepper::Stepper(Model& model, Source& data, GradientOrder& gradient_order, Batching batching,
                 const Numerics& numerics, const LossOf& loss, int64_t epoch)
    : data_(data),
      gradient_order_(gradient_order),
      batching_(std::move(batching)),
      numerics_(numerics),
      parameters_(model.parameters()),
      buffers_([&model] { return model.buffers(); }),
      order_(batching_, epoch),
      shares_memory_(!numerics.uses_streams),
      timer_(numerics.device) {
  buffers_.Remember();
  WarmUp(model, loss);
  buffers_.Restore();
}

void Stepper::WarmUp(Model& model, const LossOf& loss) {
  const c10::AutoGradMode with_gradients(true);
  const auto train_on = [&](const Loaded& input) {
    const LossResult result = Forward(loss, input, numerics_);
    metrics_.clear();
    for (const auto& [name, value] : result.metrics) metrics_.push_back(name);
    FitGradients();
    gradients_->Backward(result.value, 1);
    gradients_->Clear();
  };
  const Loaded input = LoadFirst(batching_.CutOf(0, 1));
  // At the second size that it sees, the compiler makes code for any, and tunes it for that one.
  if (model.compiles() && batching_.recut && HasWorker() && input.samples > 2 &&
      batching_.IsWhole(0)) {
    const absl::Cleanup report_again = KeepRefusalsHere();
    try {
      train_on(LoadFirst({.count = batching_.global_batch / 2}));
    } catch (const std::exception&) {
      // The model may never be given another size.
      if (gradients_ != nullptr) gradients_->Clear();
    }
  }
  train_on(input);
  gradient_order_.Learn(gradients_->Arrivals());
  if (!model.compiles()) return;

  const c10::NoGradGuard no_grad;
  const absl::Cleanup restore_mode = model.EnterEvalMode();
  const absl::Cleanup report_again = KeepRefusalsHere();
  try {
    Forward(loss, input, numerics_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // This loss function is for training only.
  }
}

// The smallest micro-batch of the epoch's first step.
Loaded Stepper::LoadFirst(Cut cut) {
  std::optional picks(order_.MicroBatch(0, cut, batching_.IsWhole(0) ? cut.count - 1 : 0));
  return data_
      .Open([picks = std::move(picks)]() mutable { return std::exchange(picks, std::nullopt); })
      ->Next();
}

void Stepper::TakeSeat(const collective::Group& group) {
  rank_ = group.rank();
  shares_memory_ = group.connection().shares_memory;
  dealer_ = Dealer(batching_.sizes().CutFor(group.size()), group.size());
  short_deal_ = Deal::Even(batching_.CutOf(batching_.steps_per_epoch() - 1, group.size()).count,
                           group.size());
  pace_ = 0;
  tally_.reset();
  NoteShare(dealer_.deal().of(rank_).size(), 0);
  ClearTimeline();
}

// Follows the group, and the program's freezing and unfreezing of parameters.
void Stepper::FitGradients() {
  std::vector<at::Tensor> trainable;
  std::ranges::copy_if(parameters_, std::back_inserter(trainable), &at::Tensor::requires_grad);
  if (gradients_ != nullptr &&
      !std::ranges::equal(trainable, gradients_->parameters(), &at::Tensor::is_same)) {
    gradients_->Clear();
    gradients_.reset();
  }
  if (tally_ == nullptr || gradients_ == nullptr || order_revision_ != gradient_order_.revision()) {
    tally_ = std::make_unique<Tally>(metrics_, std::ssize(trainable), dealer_.deal().trainers(),
                                     buffers_.packed_size(), numerics_.device);
    Gradients::Storage storage{.flat = !shares_memory_,
                               .tail_size = tally_->size(),
                               .order = gradient_order_.Sort(trainable)};
    order_revision_ = gradient_order_.revision();
    if (gradients_ == nullptr) {
      gradients_ =
          std::make_unique<Gradients>(std::move(trainable), numerics_.device, std::move(storage));
    } else {
      gradients_->Fit(std::move(storage));
    }
  }
  // Not at the failure itself: dropping tensors can wait for Python's GIL, and a regroup must not.
  if (!std::exchange(abandoned_, false)) return;
  if (numerics_.uses_streams) {
    gradients_->Wipe();  // The failed group had stopped writing before this one formed.
  } else {
    gradients_->Reallocate();
  }
}

Stepper::Work Stepper::WorkOf(int64_t offset) const {
  return {batching_.CutOf(offset, dealer_.deal().trainers()), DealOf(offset).of(rank_)};
}

bool Stepper::Seek(int64_t step) {
  const int64_t steps = batching_.steps_per_epoch();
  const int64_t epoch = (step - 1) / steps;
  const Cursor cursor{.usual = WorkOf(0), .last = WorkOf(steps - 1), .step = step};
  if (order_.epoch() == epoch && cursor == cursor_) return false;
  feed_.reset();
  if (order_.epoch() != epoch) order_ = EpochOrder(batching_, epoch);
  cursor_ = cursor;

  // Runs through this trainer's micro-batches from that step to the epoch's end.
  feed_ = data_.Open([steps, order = order_, cursor, offset = ((step - 1) % steps) - 1,
                      left = Work{}]() mutable -> std::optional<Picks> {
    while (left.share.empty()) {
      if (++offset >= steps) return std::nullopt;
      left = offset + 1 < steps ? cursor.usual : cursor.last;
      // There may be billions of steps.
      if (left.share.empty()) offset = std::max(offset, steps - 2);
    }
    return order.MicroBatch(offset, left.cut, left.share.begin++);
  });
  return true;
}

absl::StatusOr<Totals> Stepper::Run(int64_t step, const LossOf& loss, collective::Group& group,
                                    bool ask_for_halt) {
  NoteStep(step);
  Beat(v1::ACTIVITY_LOADING);
  const bool cold = Seek(step);
  FitGradients();
  buffers_.Remember();
  if (const absl::Status status = Reduce(step, loss, group, ask_for_halt); !status.ok()) {
    cursor_ = {};
    abandoned_ = true;
    return status;
  }
  ++cursor_.step;
  Totals totals = tally_->Read();
  if (totals.bad_weight) {
    wary_until_ = step + kWarySteps;
    return Run(step, loss, group, ask_for_halt);
  }
  const int64_t offset = (step - 1) % batching_.steps_per_epoch();
  Measure(totals, /*typical=*/!cold && batching_.IsWhole(offset));
  if (totals.non_finite || totals.weight == 0) {
    gradients_->Clear();
  } else {
    if (std::ranges::count(totals.used, true) == 0) {
      Refuse(absl::StrCat("the loss of step ", step,
                          " depends on no trainable parameter of the model; do not detach it"));
    }
    const auto samples = static_cast<double>(batching_.StepSize(offset));
    gradients_->Publish(totals.used, samples / totals.weight);
    buffers_.Unpack(totals.buffers);
  }
  return totals;
}

void Stepper::Measure(const Totals& totals, bool typical) {
  NoteDeviceLag(timer_.lag());
  const int64_t share = dealer_.deal().of(rank_).size();
  pace_ = typical && share > 0 ? absl::ToDoubleSeconds(timer_.elapsed() / share) : 0;
  dealer_.Learn(totals.paces);
  NoteShare(dealer_.deal().of(rank_).size(), dealer_.SpeedOf(rank_));
}

absl::Status Stepper::Reduce(int64_t step, const LossOf& loss, collective::Group& group,
                             bool ask_for_halt) {
  const c10::AutoGradMode with_gradients(true);
  const int64_t offset = (step - 1) % batching_.steps_per_epoch();
  const Reducer::Context context{*gradients_,
                                 *tally_,
                                 group,
                                 DealOf(offset),
                                 {rank_, ask_for_halt, pace_},
                                 numerics_.bf16_gradients};
  const auto reducer =
      numerics_.reproducible ? MakeTreeReducer(context) : MakeOverlappingReducer(context);
  gradients_->Clear();
  tally_->Clear();

  const Share share = context.deal.of(rank_);
  timer_.Start();
  for (int64_t index = share.begin; index < share.end; ++index) {
    RETURN_IF_ERROR(group.status());
    Beat(v1::ACTIVITY_LOADING);
    const Loaded input = feed_->Next();
    SeedRandom(numerics_.device, SeedFor(batching_.seed, RandomUse::kMicroBatch, step, index));
    Beat(v1::ACTIVITY_FORWARD);
    const LossResult result = Forward(loss, input, numerics_);
    Beat(v1::ACTIVITY_BACKWARD);
    Accumulate(step, index, result, *reducer);
    // Not before backward, in which activation checkpointing runs layers again.
    if (index == 0) tally_->SetBuffers(buffers_.Pack());
    buffers_.Restore();
    reducer->EndMicroBatch(index);
  }
  timer_.Stop();
  Beat(v1::ACTIVITY_REDUCING);
  RETURN_IF_ERROR(reducer->Finish());
  tally_->Download(gradients_->tail());
  if (numerics_.uses_streams) {
    Beat(v1::ACTIVITY_LOADING);
    feed_->Prefetch();
    Beat(v1::ACTIVITY_REDUCING);
  }
  return group.Wait();
}

void Stepper::Accumulate(int64_t step, int64_t micro_batch, const LossResult& result,
                         Reducer& reducer) {
  // The true divisor, the sum of all weights, is not known yet. The sample count is, and is usually
  // the same, which saves a pass over the gradients after the reduction.
  const auto samples =
      static_cast<double>(batching_.StepSize((step - 1) % batching_.steps_per_epoch()));
  if (result.weight) {
    if (*result.weight == 0) return;
    tally_->Add(result, *result.weight);
    reducer.Backward(micro_batch, result.value, *result.weight / samples);
    return;
  }
  // The arithmetic is the same whether or not the weight is read, so the bits are too.
  const at::Tensor& weight = result.tensor_weight;
  if (step <= wary_until_ && CheckedWeight(weight.item<double>()) == 0) return;
  tally_->Add(result, weight);
  const at::Tensor wide = Widened(result.value);
  reducer.Backward(micro_batch, wide.mul(weight.div(samples).to(wide.scalar_type())), 1);
}

}  // namespace lockstep::engine
