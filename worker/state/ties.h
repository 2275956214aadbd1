#pragma once

#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "lockstep/stateful.h"

namespace lockstep::engine {

// Finds the tensors that are another one under a second name, or a view into another that fills its
// storage. `names` are the keys of `tensors`, and of equal tensors the first is the one that stays.
checkpoint::Ties FindTies(const std::vector<std::string>& names, const StateDict& tensors);

}  // namespace lockstep::engine
