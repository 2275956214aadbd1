#include "worker/engine/sampler.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/randperm.h>

namespace lockstep::engine {

EpochOrder::EpochOrder(const Batching& batching, int64_t epoch)
    : batching_(batching), epoch_(epoch) {
  if (!batching.shuffle) return;
  auto permutation = std::make_shared<std::vector<int64_t>>(batching.samples);
  at::Tensor view = at::from_blob(permutation->data(), {batching.samples}, at::kLong);
  const uint64_t seed = static_cast<uint64_t>(batching.seed) + static_cast<uint64_t>(epoch);
  at::randperm_out(view, batching.samples, at::detail::createCPUGenerator(seed));
  permutation_ = std::move(permutation);
}

std::vector<int64_t> EpochOrder::MicroBatch(int64_t offset, int64_t index) const {
  const int64_t stride = batching_.global_batch / batching_.micro_batch;
  const int64_t end = batching_.SamplesIn(offset + 1);
  std::vector<int64_t> samples;
  for (int64_t position = batching_.SamplesIn(offset) + index; position < end; position += stride) {
    samples.push_back(permutation_ == nullptr ? position : (*permutation_)[position]);
  }
  return samples;
}

}  // namespace lockstep::engine
