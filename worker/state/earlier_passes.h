#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "lockstep/stateful.h"

namespace lockstep::engine {

// The passes of the next step that have updated the state already. As a part of the state, it lets
// a trainer join or resume between two passes. It is empty between two steps.
struct EarlierPasses final : Stateful {
  StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;

  int64_t count = 0;
  // These are their losses and metrics, which the step will report.
  std::map<std::string, double> metrics;
};

}  // namespace lockstep::engine
