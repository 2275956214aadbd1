#pragma once

#include <any>
#include <functional>

#include "lockstep/run.h"
#include "worker/data/source.h"

namespace lockstep::engine {

// How the loss function is run.
struct Numerics {
  c10::Device device = c10::kCPU;
  bool bf16 = false;
  bool reproducible = false;
  bool bf16_gradients = false;
  // See collective::BackendKind.
  bool uses_streams = false;
};

struct LossResult : Loss {
  // If it is defined, it takes the place of `weight`.
  at::Tensor tensor_weight;
};

// The user's loss function, on a batch of its source's own kind.
using LossOf = std::function<LossResult(const std::any&)>;

// Runs the loss function on one batch, and checks what it gave. The result has a `weight`, unless
// reading that would wait for the device. Then `tensor_weight` is a float64 scalar there.
LossResult Forward(const LossOf& function, const Loaded& input, const Numerics& numerics);

// Returns `weight`, and refuses one that is negative or not finite.
double CheckedWeight(double weight);

}  // namespace lockstep::engine
