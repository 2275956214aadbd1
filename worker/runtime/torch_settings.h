#pragma once

#include <c10/core/Device.h>

#include "worker/runtime/undo.h"

// These change settings of libtorch, and of the process around it.
namespace lockstep::engine {

// Sets up the whole process for training. `reproducible` asks for deterministic kernels.
void PrepareProcess(c10::Device device, bool reproducible);

// Turns on bfloat16 autocast for this thread, if `enabled`.
[[nodiscard]] Undo EnterAutocast(c10::Device device, bool enabled);

}  // namespace lockstep::engine
