#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

// A sparse gradient is reduced as a dense one, whose absent rows hold -0. That is the one number
// which a sum gives only if all its terms are it. So the sum still shows which rows anyone had,
// even those whose values are 0, and SparseAdam treats these differently.
namespace lockstep::engine {

at::Tensor MarkAbsentRows(const at::Tensor& sparse);

// The reverse, with so many sparse dimensions. It waits for the device.
at::Tensor DropAbsentRows(const at::Tensor& dense, int64_t sparse_dim);

}  // namespace lockstep::engine
