#pragma once

#include <absl/functional/function_ref.h>

#include "worker/state/layout.h"
#include "worker/state/model.h"

// Finds out which of a model's tensors its forward pass writes to.
namespace lockstep::engine {

// Calls its argument, which runs the loss function, and may watch it meanwhile.
using AroundForward = absl::FunctionRef<void(absl::FunctionRef<void()>)>;
// Runs one micro-batch's forward and backward passes. The forward pass goes through the argument.
using Trial = absl::FunctionRef<void(AroundForward)>;

// Runs `pass` once or twice to see what it writes to, and leaves the model as it was. Meanwhile the
// host holds a copy of the parameters, as it does for a checkpoint.
//
// There is one exception. A tensor that the first pass writes to and the second does not is being
// initialised lazily. It keeps its new values if it is an unsaved buffer, or if the model is
// `untrained`.
Layout::Writes LearnWrites(Model& model, c10::Device device, bool untrained, Trial pass);

}  // namespace lockstep::engine
