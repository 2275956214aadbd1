#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep {

// The tensors of one micro-batch, such as inputs and targets.
using Batch = std::vector<at::Tensor>;

// Samples that can be fetched by number. Every trainer must see the same ones.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;

  // Collates these samples on the CPU; Lockstep moves them to the device. It runs ahead of training
  // on other threads, so it must be thread-safe and must not draw from torch's global generator.
  virtual Batch get(std::span<const int64_t> indices) const = 0;
};

}  // namespace lockstep
