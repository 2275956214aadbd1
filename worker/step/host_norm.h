#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::engine {

// Returns the sum of the squares of `block`, a dense tensor of real numbers on the CPU. It calls no
// operator, whose overhead would slow down a model with many small parameters.
double SquaredNormOnHost(const at::Tensor& block);

}  // namespace lockstep::engine
