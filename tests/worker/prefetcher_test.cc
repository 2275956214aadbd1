#include "worker/data/prefetcher.h"

#include <stdexcept>

#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>

namespace lockstep::engine {
namespace {

// Each sample is its own index, and sample 50 cannot be read.
class Indices final : public Dataset {
 public:
  int64_t size() const override { return 100; }
  Batch get(std::span<const int64_t> indices, std::span<const uint64_t> /*seeds*/) const override {
    if (indices[0] == 50) throw std::runtime_error("sample 50 is damaged");
    return {at::tensor(indices[0])};
  }
};

TEST(Prefetcher, DamagedSample_EarlierBatchesComeInOrderAndThenItsError) {
  const Indices data;
  Prefetcher prefetcher(data, c10::kCPU, [next = int64_t{0}]() mutable {
    return BatchIndices{.indices = {next++}, .seeds = {0}};
  });
  for (int64_t index = 0; index < 50; ++index) {
    ASSERT_EQ(std::any_cast<Batch>(prefetcher.Next().batch)[0].item<int64_t>(), index);
  }
  EXPECT_THROW(prefetcher.Next(), std::runtime_error);
}

}  // namespace
}  // namespace lockstep::engine
