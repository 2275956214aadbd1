#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "worker/step/step_totals.h"

namespace lockstep::engine {

// Counts the steps in a row that train nothing, and fails a job that has stopped learning.
class FruitlessSteps {
 public:
  FruitlessSteps() = default;
  // `steps_per_epoch` is absent for a stream.
  FruitlessSteps(int64_t total_steps, std::optional<int64_t> steps_per_epoch);

  // Counts a step that is skipped for its totals, and returns the reason.
  std::string OnSkipped(int64_t step, const StepTotals& totals);
  // Counts a step whose body runs.
  void OnReduced(int64_t step, const StepTotals& totals);
  // Call this at an epoch's end. A stream shows only then that the job has skipped all its data.
  void OnEpochEnd(int64_t step) const;

 private:
  [[noreturn]] void FailAsAllSkipped(int64_t step) const;

  int64_t skip_limit_ = 0;
  int64_t skipped_ = 0;
  int non_finite_ = 0;
  int overflowed_ = 0;
  std::string reason_;
};

}  // namespace lockstep::engine
