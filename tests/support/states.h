#pragma once

#include <algorithm>

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "lockstep/stateful.h"

namespace lockstep::test {

// A state that is hard to transfer, and whose contents follow from one number.
class AwkwardState final : public Stateful {
 public:
  // The tensors span several chunks, with boundaries inside tensors, and are of every awkward kind.
  explicit AwkwardState(double value)
      : state_{{"big", at::arange(2'500'001, at::kFloat).add(value)},
               {"count", at::full({}, value, at::kLong)},
               {"empty", at::zeros({0, 3})},
               {"flags", at::full({3}, value > 0, at::kBool)},
               {"strided", at::arange(12, at::kBFloat16).add(value).view({3, 4}).t()}} {}

  StateDict state_dict() const override { return state_; }
  void load_state_dict(const StateDict& state) override { copy_state(state, state_); }

  bool operator==(const AwkwardState& other) const {
    return std::ranges::all_of(state_, [&](const auto& entry) {
      return entry.second.equal(other.state_.at(entry.first));
    });
  }

 private:
  StateDict state_;
};

}  // namespace lockstep::test
