#pragma once

#include <any>
#include <functional>

#include "lockstep/run.h"
#include "worker/data/source.h"

// Runs the user's loss function on one batch, for training and for evaluation.
namespace lockstep::engine {

// The settings that decide how a step is computed.
struct Numerics {
  c10::Device device = c10::kCPU;
  bool bf16 = false;
  bool reproducible = false;
  bool bf16_gradients = false;
  // This is a copy of collective::BackendKind::uses_streams.
  bool uses_streams = false;
};

struct LossResult : Loss {
  // If this is defined, it takes the place of `weight`.
  at::Tensor tensor_weight;
};

// The user's loss function. Its argument is a LoadedBatch::batch, whose type only the data source
// and this function know.
using AnyLossFunction = std::function<LossResult(const std::any&)>;

// Runs the loss function on one batch, and fails the job if the result is malformed. The result has
// a `weight`, unless reading the weight would wait for the device. In that case `tensor_weight` is
// a float64 scalar on the device.
LossResult Forward(const AnyLossFunction& function, const LoadedBatch& input,
                   const Numerics& numerics);

// Returns `weight`, or fails the job if it is negative or not finite.
double CheckedWeight(double weight);

}  // namespace lockstep::engine
