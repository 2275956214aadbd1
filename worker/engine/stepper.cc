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
      order_(batching_, epoch) {
  const c10::AutoGradMode with_gradients(true);
  const Loaded input = data.Open([picks = std::optional(order_.MicroBatch(0, 0))]() mutable {
                             return std::exchange(picks, std::nullopt);
                           })
                           ->Next();
  buffers_.Remember();
  const Loss result = Forward(loss, input, numerics);
  for (const auto& [name, value] : result.metrics) metrics_.push_back(name);
  FitGradients();
  gradients_->Backward(result.value, 1);
  gradients_->Clear();
  if (model.compiles()) {
    const c10::NoGradGuard no_grad;
    const absl::Cleanup restore_mode = model.EnterEvalMode();
    const absl::Cleanup report_again = KeepRefusalsHere();
    try {
      Forward(loss, input, numerics);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // This loss function is for training only.
    }
  }
  buffers_.Restore();
}

// Follows the program's freezing and unfreezing of parameters.
void Stepper::FitGradients() {
  std::vector<at::Tensor> trainable;
  std::ranges::copy_if(parameters_, std::back_inserter(trainable), &at::Tensor::requires_grad);
  if (gradients_ != nullptr) {
    if (std::ranges::equal(trainable, gradients_->parameters(), &at::Tensor::is_same)) return;
    gradients_->Clear();
    gradients_.reset();
  }
  tally_ = std::make_unique<Tally>(metrics_, std::ssize(trainable), buffers_.packed_size(),
                                   numerics_.device);
  gradients_ = std::make_unique<Gradients>(std::move(trainable), tally_->size(), numerics_.device);
}

void Stepper::Seek(const Cursor& cursor) {
  const int64_t epoch = (cursor.step - 1) / batching_.steps_per_epoch();
  if (order_.epoch() == epoch && cursor == cursor_) return;
  feed_.reset();
  if (order_.epoch() != epoch) order_ = EpochOrder(batching_, epoch);
  cursor_ = cursor;

  // Runs through this trainer's micro-batches from that step to the epoch's end.
  feed_ = data_.Open([batching = batching_, order = order_, cursor,
                      offset = ((cursor.step - 1) % batching_.steps_per_epoch()) - 1,
                      left = Share{}]() mutable -> std::optional<Picks> {
    while (left.empty()) {
      if (++offset >= batching.steps_per_epoch()) return std::nullopt;
      left = ShareOf(batching.MicroBatches(offset), cursor.rank, cursor.world_size);
      // All steps but the last are shared out alike, and there may be billions.
      if (left.empty()) offset = std::max(offset, batching.steps_per_epoch() - 2);
    }
    return order.MicroBatch(offset, left.begin++);
  });
}

absl::StatusOr<Totals> Stepper::Run(int64_t step, const LossOf& loss, collective::Group& group,
                                    bool ask_for_halt) {
  Beat(v1::ACTIVITY_LOADING);
  Seek({.rank = group.rank(), .world_size = group.size(), .step = step});
  // Not at the failure itself: dropping tensors can wait for Python's GIL, and a regroup must not.
  if (std::exchange(abandoned_, false)) gradients_->Reallocate();
  FitGradients();
  buffers_.Remember();
  if (const absl::Status status = Reduce(step, loss, group, ask_for_halt); !status.ok()) {
    cursor_ = {};
    abandoned_ = true;
    return status;
  }
  ++cursor_.step;
  Totals totals = tally_->Read(gradients_->tail());
  if (totals.non_finite || totals.weight == 0) {
    gradients_->Clear();
  } else {
    if (std::ranges::count(totals.used, true) == 0) {
      Refuse(absl::StrCat("the loss of step ", step,
                          " depends on no trainable parameter of the model; do not detach it"));
    }
    const auto samples =
        static_cast<double>(batching_.StepSize((step - 1) % batching_.steps_per_epoch()));
    gradients_->Publish(totals.used, samples / totals.weight);
    buffers_.Unpack(totals.buffers);
  }
  return totals;
}

absl::Status Stepper::Reduce(int64_t step, const LossOf& loss, collective::Group& group,
                             bool ask_for_halt) {
  const c10::AutoGradMode with_gradients(true);
  const int64_t offset = (step - 1) % batching_.steps_per_epoch();
  const Reducer::Context context{*gradients_, *tally_, group, batching_.MicroBatches(offset),
                                 ask_for_halt};
  const auto reducer =
      numerics_.reproducible ? MakeTreeReducer(context) : MakeOverlappingReducer(context);
  gradients_->Clear();
  tally_->Clear();

  const Share share = ShareOf(context.micro_batches, group.rank(), group.size());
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
  Beat(v1::ACTIVITY_REDUCING);
  return reducer->Finish();
}

}  // namespace lockstep::engine
