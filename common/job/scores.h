#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <string>

#include "lockstep/v1/trainer.pb.h"

namespace lockstep {

// Computes the weighted means over an evaluation's batches. Adding the batches in the same order
// gives the same bits. A ScoreSum is not thread-safe.
class ScoreSum {
 public:
  void Add(const v1::BatchResult& batch) {
    // A batch without weight has nothing to average over, and its values may well be NaN.
    if (batch.weight() == 0) return;
    for (const auto& [name, value] : batch.values()) {
      sums_[name].weighted += value * batch.weight();
      sums_[name].weight += batch.weight();
    }
  }

  // Returns the means so far. "loss" is always among them, and is NaN if no batch had weight.
  v1::Scores Means(int64_t samples) const {
    v1::Scores scores;
    scores.set_samples(samples);
    auto& values = *scores.mutable_values();
    values["loss"] = std::numeric_limits<double>::quiet_NaN();
    for (const auto& [name, sum] : sums_) values[name] = sum.weighted / sum.weight;
    return scores;
  }

 private:
  struct Sum {
    double weighted = 0;
    double weight = 0;
  };
  std::map<std::string, Sum> sums_;
};

}  // namespace lockstep
