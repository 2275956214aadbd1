#pragma once

#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "lockstep/stateful.h"

namespace lockstep::engine {

// Finds tied weights: tensors that are another tensor under a second name, or a view into another
// that fills its storage. `names` are the keys of `tensors`. Of several equal tensors, the first in
// `names` is the one that the others are tied to.
checkpoint::Ties FindTies(const std::vector<std::string>& names, const StateDict& tensors);

}  // namespace lockstep::engine
