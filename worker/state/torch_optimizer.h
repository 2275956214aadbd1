#pragma once

#include <memory>

#include "lockstep/stateful.h"

namespace torch::optim {
class Optimizer;
}

namespace lockstep::engine {

// The state of one of libtorch's own optimizers, with its learning rates. `optimizer` must outlive
// it.
std::unique_ptr<Stateful> StateOf(torch::optim::Optimizer& optimizer);

}  // namespace lockstep::engine
