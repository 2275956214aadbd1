#include "worker/step/forward.h"

#include <cmath>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include "common/base/text.h"
#include "worker/runtime/failure.h"
#include "worker/runtime/torch_settings.h"

namespace lockstep::engine {

double CheckedWeight(double weight) {
  if (!std::isfinite(weight) || weight < 0) {
    FailJob(absl::StrCat("the loss has the weight ", weight, ", but it must be 0 or more"));
  }
  return weight;
}

LossResult Forward(const AnyLossFunction& function, const LoadedBatch& input,
                   const Numerics& numerics) {
  const absl::Cleanup leave_autocast = EnterAutocast(numerics.device, numerics.bf16);
  LossResult loss = function(input.batch);
  const auto is_scalar = [](const at::Tensor& value) {
    return value.defined() && value.numel() == 1;
  };
  if (!is_scalar(loss.value)) FailJob("the loss must be a scalar: the mean over the micro-batch");
  if (!loss.objective.defined()) loss.objective = loss.value;
  for (const auto& [name, value] : loss.metrics) {
    if (!is_scalar(value)) FailJob(absl::StrCat("the metric '", name, "' must be a scalar"));
    if (name == "loss" || name == "samples" || name != ValidUtf8(name)) {
      FailJob(absl::StrCat("a metric cannot be called '", name, "'; rename it"));
    }
  }
  if (const at::Tensor weight = std::exchange(loss.tensor_weight, {}); weight.defined()) {
    if (!is_scalar(weight)) FailJob("the loss's weight must be a scalar");
    if (numerics.uses_streams && weight.device() == numerics.device) {
      // The program may reuse its tensor for the next micro-batch.
      loss.tensor_weight =
          weight.detach().reshape({}).to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
      return loss;
    }
    loss.weight = weight.item<double>();
  }
  loss.weight = CheckedWeight(loss.weight.value_or(static_cast<double>(input.samples)));
  return loss;
}

}  // namespace lockstep::engine
