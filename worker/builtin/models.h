#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <absl/status/statusor.h>
#include <torch/nn/module.h>

#include "lockstep/v1/job.pb.h"

namespace lockstep::builtin {

inline constexpr int64_t kByteValues = 256;

inline int64_t VocabSize(const v1::ModelSpec& spec) {
  return spec.has_vocab_size() ? spec.vocab_size() : kByteValues;
}

// A built-in model. bench/reference_models.py has the same models in Python: they begin with the
// same weights from the same seed, and load what `lockstep export` writes.
class Network : public torch::nn::Module {
 public:
  // Returns a score for each class, in the last dimension.
  virtual at::Tensor Forward(at::Tensor inputs) = 0;
};

// Returns a model on the CPU, initialised from torch's global generator.
absl::StatusOr<std::shared_ptr<Network>> MakeNetwork(const v1::ModelSpec& spec,
                                                     std::vector<int64_t> sample_shape);

}  // namespace lockstep::builtin
