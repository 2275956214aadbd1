#include "worker/loop/fruitless_steps.h"

#include <algorithm>

#include <absl/strings/str_cat.h>

#include "worker/runtime/failure.h"

namespace lockstep::engine {
namespace {

// A few bad batches are bad luck. This many in a row mean that the model has diverged.
constexpr int kNonFiniteLimit = 20;
// A scaler halves its scale at each overflow, so by then no scale is the cause.
constexpr int kOverflowLimit = 100;
// This stands in for the length of a stream's epoch, which may have no end.
constexpr int64_t kStreamSkipLimit = 1000;

}  // namespace

// A job that skips a whole epoch, or all of its steps, learns nothing from its data.
FruitlessSteps::FruitlessSteps(int64_t total_steps, std::optional<int64_t> steps_per_epoch)
    : skip_limit_(std::min(
          total_steps,
          std::max<int64_t>(steps_per_epoch.value_or(kStreamSkipLimit), kNonFiniteLimit))) {}

std::string FruitlessSteps::OnSkipped(int64_t step, const StepTotals& totals) {
  reason_ = "its micro-batches have no weight";
  if (totals.non_finite) {
    reason_ = absl::StrCat(
        "the loss or gradient is not finite on ",
        totals.non_finite_rank ? absl::StrCat("rank ", *totals.non_finite_rank) : "several ranks");
    if (++non_finite_ == kNonFiniteLimit) {
      FailJob(absl::StrCat("in step ", step, " ", reason_, ", as in the ", kNonFiniteLimit - 1,
                           " steps before; lower the learning rate, or check the data"));
    }
  }
  if (++skipped_ == skip_limit_) FailAsAllSkipped(step);
  return reason_;
}

void FruitlessSteps::OnPass(int64_t step, size_t pass, const StepTotals& totals) {
  int& overflows = overflows_by_pass_[pass];
  overflows = totals.overflowed ? overflows + 1 : 0;
  if (overflows == kOverflowLimit) {
    FailJob(absl::StrCat("in step ", step,
                         " the loss or its scaled gradient is not finite, as in the ",
                         kOverflowLimit - 1,
                         " steps before; lower the learning rate, look for a term such as sqrt(0), "
                         "or use bf16"));
  }
}

void FruitlessSteps::OnEpochEnd(int64_t step) const {
  if (step > 0 && skipped_ == step) FailAsAllSkipped(step);
}

void FruitlessSteps::FailAsAllSkipped(int64_t step) const {
  FailJob(absl::StrCat("all ", skipped_, " steps up to step ", step,
                       " were skipped, the last because ", reason_,
                       "; check the data and the loss"));
}

}  // namespace lockstep::engine
