#pragma once

#include <any>
#include <functional>
#include <string>
#include <vector>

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
  // The backward pass starts from this. It is `value`, unless the function gives another tensor,
  // such as the scaled loss of fp16.
  at::Tensor objective;
};

// The user's loss function. Its argument is a LoadedBatch::batch, whose type only the data source
// and this function know.
using AnyLossFunction = std::function<LossResult(const std::any&)>;

// Tensors with a row for each sample.
using Features = std::vector<at::Tensor>;
// Takes a LoadedBatch::batch.
using FeatureFunction = std::function<Features(const std::any&)>;

// One *pass* over a step's samples, which gives one whole gradient. Most steps have only one.
struct Pass {
  AnyLossFunction loss;
  // If this is set, it takes each micro-batch, and `loss` takes the Features of the whole step.
  FeatureFunction features;
  // The loss is scaled, so an overflow of its gradient is for the program's scaler to handle.
  bool scaled = false;
  // The step's body applies the last pass. Any other is applied by `update`, and its loss and
  // metrics are reported under `name`.
  std::function<void()> update;
  std::string name;
};

// Runs the loss function on one batch, and fails the job if the result is malformed. The result has
// a `weight`, unless reading the weight would wait for the device. In that case `tensor_weight` is
// a float64 scalar on the device.
LossResult Forward(const AnyLossFunction& function, const LoadedBatch& input,
                   const Numerics& numerics);

// Returns `weight`, or fails the job if it is negative or not finite.
double CheckedWeight(double weight);

}  // namespace lockstep::engine
