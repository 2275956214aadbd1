#pragma once

#include <absl/functional/function_ref.h>

#include "worker/state/layout.h"
#include "worker/state/model.h"

namespace lockstep::engine {

// Runs the loss function that it is given.
using AroundForward = absl::FunctionRef<void(absl::FunctionRef<void()>)>;
// Runs one micro-batch's two passes, and the first of them through its argument.
using Pass = absl::FunctionRef<void(AroundForward)>;

// Runs `pass` once or twice to see what it writes to, and leaves the model as it was. Meanwhile the
// host holds a copy of the parameters, as it does for a save.
//
// A tensor that only the first pass ever writes to is being initialised. It keeps those values if
// it is an unsaved buffer, or if the model is `untrained`.
Layout::Writes LearnWrites(Model& model, c10::Device device, bool untrained, Pass pass);

}  // namespace lockstep::engine
