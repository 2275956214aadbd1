#include "worker/step/host_norm.h"

#include <array>
#include <numeric>

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>

#include "common/base/simd.h"

namespace lockstep::engine {
namespace {

template <typename Number>
[[gnu::always_inline]] inline double SumSquares(const Number* values, int64_t count) {
  using Wide = at::opmath_type<Number>;
  // Independent sums let the compiler use several vector registers at once.
  constexpr int64_t kLanes = 32;
  std::array<Wide, kLanes> sums{};
  const auto square = [](Wide value) { return value * value; };
  int64_t next = 0;
  for (; next + kLanes <= count; next += kLanes) {
#pragma GCC unroll kLanes
    for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += square(values[next + lane]);
  }
  Wide rest = 0;
  for (; next < count; ++next) rest += square(values[next]);
  return std::accumulate(sums.begin(), sums.end(), double{rest});
}

LOCKSTEP_WITH_AVX2_CLONE
double SumSquares(const float* values, int64_t count) { return SumSquares<float>(values, count); }

}  // namespace

double SquaredNormOnHost(const at::Tensor& block) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kHalf, at::kBFloat16, block.scalar_type(), "norm",
      [&] { return SumSquares(block.const_data_ptr<scalar_t>(), block.numel()); });
}

}  // namespace lockstep::engine
