#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

// A sparse gradient is reduced as a dense one whose absent rows hold -0, because a sum is -0 only
// if all of its terms are. So the sum still shows which rows any trainer had, even rows whose
// values are 0. That matters to SparseAdam, which treats those differently from absent rows.
namespace lockstep::engine {

// Returns `sparse` as a dense tensor with -0 in its absent rows.
at::Tensor MarkAbsentRows(const at::Tensor& sparse);

// Reverses MarkAbsentRows(), and gives the result `sparse_dim` sparse dimensions. It waits for the
// device.
at::Tensor DropAbsentRows(const at::Tensor& dense, int64_t sparse_dim);

}  // namespace lockstep::engine
