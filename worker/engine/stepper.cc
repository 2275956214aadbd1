#include "worker/engine/stepper.h"

#include <cmath>
#include <numeric>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <c10/core/GradMode.h>

#include "common/status.h"
#include "worker/engine/control.h"
#include "worker/engine/reducer.h"

namespace lockstep::engine {

Loss Forward(const LossFunction& function, const Prefetcher::Loaded& input,
             const Numerics& numerics) {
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

Stepper::Stepper(Model& model, const Dataset& data, const Batching& batching,
                 const Numerics& numerics, const LossFunction& loss)
    : data_(data), batching_(batching), numerics_(numerics), buffers_(model.buffers()) {
  const c10::AutoGradMode with_gradients(true);
  std::vector<int64_t> samples(std::min(batching.micro_batch, batching.samples));
  std::iota(samples.begin(), samples.end(), 0);
  Prefetcher once(data, numerics.device, [&] { return std::exchange(samples, {}); });
  buffers_.Remember();
  const Loss result = Forward(loss, once.Next(), numerics);

  std::vector<std::string> metrics;
  metrics.reserve(result.metrics.size());
  for (const auto& [name, value] : result.metrics) metrics.push_back(name);
  std::vector<at::Tensor> parameters = model.parameters();
  tally_ = std::make_unique<Tally>(std::move(metrics), std::ssize(parameters),
                                   buffers_.packed_size(), numerics.device);
  gradients_ = std::make_unique<Gradients>(std::move(parameters), tally_->size(), numerics.device);
  gradients_->Backward(result.value, 1);
  gradients_->Clear();
  buffers_.Restore();
}

void Stepper::Seek(const Cursor& cursor) {
  const int64_t epoch = (cursor.step - 1) / batching_.steps_per_epoch();
  const bool same_epoch = order_ && order_->epoch() == epoch;
  if (same_epoch && cursor == cursor_) return;
  if (!same_epoch) order_.emplace(batching_, epoch);
  cursor_ = cursor;

  // Runs through this trainer's micro-batches from that step to the epoch's end.
  auto plan = [batching = batching_, order = *order_, cursor,
               offset = ((cursor.step - 1) % batching_.steps_per_epoch()) - 1,
               left = Share{}]() mutable {
    while (left.empty()) {
      if (++offset == batching.steps_per_epoch()) return std::vector<int64_t>();
      left = ShareOf(batching.MicroBatches(offset), cursor.rank, cursor.world_size);
    }
    return order.MicroBatch(offset, left.begin++);
  };
  prefetcher_ = std::make_unique<Prefetcher>(data_, numerics_.device, std::move(plan));
}

absl::StatusOr<Totals> Stepper::Run(int64_t step, const LossFunction& loss,
                                    collective::Group& group, bool ask_for_halt) {
  Beat(v1::ACTIVITY_LOADING);
  Seek({.rank = group.rank(), .world_size = group.size(), .step = step});
  buffers_.Remember();
  if (const absl::Status status = Reduce(step, loss, group, ask_for_halt); !status.ok()) {
    cursor_ = {};
    gradients_->Reallocate();
    return status;
  }
  ++cursor_.step;
  Totals totals = tally_->Read(gradients_->tail());
  if (totals.non_finite || totals.weight == 0) {
    gradients_->Clear();
  } else {
    const auto samples =
        static_cast<double>(batching_.StepSize((step - 1) % batching_.steps_per_epoch()));
    gradients_->Publish(totals.used, samples / totals.weight);
    buffers_.Unpack(totals.buffers);
  }
  return totals;
}

absl::Status Stepper::Reduce(int64_t step, const LossFunction& loss, collective::Group& group,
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
    SeedRandom(numerics_.device, batching_.seed, RandomUse::kMicroBatch, step, index);
    Beat(v1::ACTIVITY_LOADING);
    const Prefetcher::Loaded input = prefetcher_->Next();
    Beat(v1::ACTIVITY_FORWARD);
    const Loss result = Forward(loss, input, numerics_);
    Beat(v1::ACTIVITY_BACKWARD);
    if (index == 0) tally_->SetBuffers(buffers_.Pack());
    if (const double weight = result.weight.value_or(0); weight > 0) {
      tally_->Add(result, weight);
      // The true divisor, the sum of all weights, is not known yet. The sample count is, and is
      // usually the same, which saves a pass over the gradients after the reduction.
      reducer->Backward(index, result.value,
                        weight / static_cast<double>(batching_.StepSize(offset)));
    }
    buffers_.Restore();
    reducer->EndMicroBatch(index);
  }
  Beat(v1::ACTIVITY_REDUCING);
  return reducer->Finish();
}

}  // namespace lockstep::engine
