#pragma once

#include <cstdint>
#include <map>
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
  // Counts a pass whose gradient is given to the program.
  void OnPass(int64_t step, size_t pass, const StepTotals& totals);
  // Counts a step whose body runs.
  void OnBody() { non_finite_ = skipped_ = 0; }
  // Call this at an epoch's end. A stream shows only then that the job has skipped all its data.
  void OnEpochEnd(int64_t step) const;

 private:
  [[noreturn]] void FailAsAllSkipped(int64_t step) const;

  int64_t skip_limit_ = 0;
  int64_t skipped_ = 0;
  int64_t non_finite_ = 0;
  std::map<size_t, int> overflows_by_pass_;
  std::string reason_;
};

}  // namespace lockstep::engine
