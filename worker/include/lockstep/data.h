#pragma once

#include <cstdint>
#include <functional>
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

  // Collates these samples on the CPU; Lockstep moves them to the device. This runs ahead of
  // training on other threads, so it must be thread-safe and must not draw from torch's global
  // generator. Augment each sample from its entry in `seeds`, which is the same whichever trainer
  // loads the sample.
  virtual Batch get(std::span<const int64_t> indices, std::span<const uint64_t> seeds) const = 0;
};

// Returns the sample at each of `positions`, which are those of one step within `epoch`. The result
// must depend on the arguments alone, so draw random numbers from `seed`. It is called on other
// threads.
using SampleOrder = std::function<std::vector<int64_t>(
    int64_t epoch, std::span<const int64_t> positions, uint64_t seed)>;

}  // namespace lockstep
