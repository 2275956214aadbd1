#include "worker/engine/stepper.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <c10/core/GradMode.h>

#include "common/status.h"
#include "worker/engine/control.h"
#include "worker/engine/reducer.h"

namespace lockstep::engine {

Loss Forward(const LossOf& function, const Loaded& input, const Numerics& numerics) {
  const absl::Cleanup leave_autocast = EnterAutocast(numerics.device, numerics.bf16);
  Loss loss = function(input.batch);
  const auto is_scalar = [](const at::Tensor& value) {
    return value.defined() && value.numel() == 1;
  };
  if (!is_scalar(loss.value)) Refuse("the loss must be a scalar: the mean over the micro-batch");
  for (const auto& [name, value] : loss.metrics) {
    if (!is_scalar(value)) Refuse(absl::StrCat("the metric '", name, "' must be a scalar"));
    if (name == "loss" || name == "samples" || name != ValidUtf8(name)) {
      Refuse(absl::StrCat("a metric cannot be called '", name, "'; rename it"));
    }
  }
  const double weight = loss.weight.value_or(static_cast<double>(input.samples));
  if (!std::isfinite(weight) || weight < 0) {
    Refuse(absl::StrCat("the loss has the weight ", weight, ", but it must be 0 or more"));
  }
  loss.weight = weight;
  return loss;
}

Stepper::Stepper(Model& model, Source& data, Batching batching, const Numerics& numerics,
                 const LossOf& loss, int64_t epoch)
    : data_(data),
      batching_(std::move(batching)),
      numerics_(numerics),
      parameters_(model.parameters()),
      buffers_([&model] { return model.buffers(); }),
      order_(batching_, epoch),
      shares_memory_(numerics.device.is_cpu()),
      timer_(numerics.device) {
  buffers_.Remember();
  WarmUp(model, loss);
  buffers_.Restore();
}

void Stepper::WarmUp(Model& model, const LossOf& loss) {
  const c10::AutoGradMode with_gradients(true);
  const auto train_on = [&](const Loaded& input) {
    const Loss result = Forward(loss, input, numerics_);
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
  if (tally_ == nullptr || gradients_ == nullptr) {
    tally_ = std::make_unique<Tally>(metrics_, std::ssize(trainable), dealer_.deal().trainers(),
                                     buffers_.packed_size(), numerics_.device);
  }
  const Gradients::Storage storage{.flat = !shares_memory_, .tail_size = tally_->size()};
  if (gradients_ == nullptr) {
    gradients_ = std::make_unique<Gradients>(std::move(trainable), numerics_.device, storage);
  } else if (abandoned_ || storage != gradients_->storage()) {
    // Not at the failure itself: dropping tensors can wait for Python's GIL, and a regroup must
    // not.
    gradients_->Reallocate(storage);
  }
  abandoned_ = false;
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
  Totals totals = tally_->Read(gradients_->tail());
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
    const Loss result = Forward(loss, input, numerics_);
    Beat(v1::ACTIVITY_BACKWARD);
    if (const double weight = result.weight.value_or(0); weight > 0) {
      tally_->Add(result, weight);
      // The true divisor, the sum of all weights, is not known yet. The sample count is, and is
      // usually the same, which saves a pass over the gradients after the reduction.
      reducer->Backward(index, result.value,
                        weight / static_cast<double>(batching_.StepSize(offset)));
    }
    // Not before backward, in which activation checkpointing runs layers again.
    if (index == 0) tally_->SetBuffers(buffers_.Pack());
    buffers_.Restore();
    reducer->EndMicroBatch(index);
  }
  timer_.Stop();
  Beat(v1::ACTIVITY_REDUCING);
  return reducer->Finish();
}

}  // namespace lockstep::engine
