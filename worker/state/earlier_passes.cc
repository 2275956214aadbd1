#include "worker/state/earlier_passes.h"

#include <string_view>

#include <ATen/ops/scalar_tensor.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

namespace lockstep::engine {
namespace {

constexpr char kCountTensor[] = "count";
constexpr char kMetricPrefix[] = "metrics.";

}  // namespace

StateDict EarlierPasses::state_dict() const {
  if (count == 0) return {};
  StateDict state{{kCountTensor, at::scalar_tensor(count, at::kLong)}};
  for (const auto& [name, value] : metrics) {
    state[absl::StrCat(kMetricPrefix, name)] = at::scalar_tensor(value, at::kDouble);
  }
  return state;
}

void EarlierPasses::load_state_dict(const StateDict& state) {
  count = state.empty() ? 0 : state.at(kCountTensor).item<int64_t>();
  metrics.clear();
  for (const auto& [key, value] : state) {
    std::string_view name = key;
    if (absl::ConsumePrefix(&name, kMetricPrefix)) metrics.emplace(name, value.item<double>());
  }
}

}  // namespace lockstep::engine
