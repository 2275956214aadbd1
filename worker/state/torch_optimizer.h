#pragma once

#include <memory>

#include "lockstep/stateful.h"

namespace torch::optim {
class Optimizer;
}

namespace lockstep::engine {

// Returns the state of one of libtorch's own optimizers, with its learning rates. Fails the job for
// any other optimizer. `optimizer` must outlive the result.
std::unique_ptr<Stateful> StateOf(torch::optim::Optimizer& optimizer);

}  // namespace lockstep::engine
