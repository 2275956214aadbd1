#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::engine {

// The sum of the squares of `block`, a dense tensor of real numbers on the CPU. This calls no
// operator, whose overhead a model with many small parameters would feel.
double SquaredNormOnHost(const at::Tensor& block);

}  // namespace lockstep::engine
