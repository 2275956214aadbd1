#include "worker/engine/gradient_order.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <utility>

#include <ATen/ops/tensor.h>

namespace lockstep::engine {
namespace {

constexpr char kKeys[] = "keys";

auto IndexByIdentity(const std::vector<at::Tensor>& tensors) {
  std::unordered_map<const c10::TensorImpl*, size_t> indices;
  for (const at::Tensor& tensor : tensors)
    indices.emplace(tensor.unsafeGetTensorImpl(), indices.size());
  return indices;
}

}  // namespace

GradientOrder::GradientOrder(std::vector<at::Tensor> parameters)
    : parameters_(std::move(parameters)), keys_(parameters_.size()) {
  Learn({});
}

void GradientOrder::Learn(const std::vector<at::Tensor>& reached) {
  std::iota(keys_.rbegin(), keys_.rend(), std::ssize(reached));
  const auto indices = IndexByIdentity(parameters_);
  for (int64_t key = 0; const at::Tensor& parameter : reached) {
    keys_[indices.at(parameter.unsafeGetTensorImpl())] = key++;
  }
  ++revision_;
}

std::vector<size_t> GradientOrder::Sort(const std::vector<at::Tensor>& trainable) const {
  const auto indices = IndexByIdentity(parameters_);
  std::vector<size_t> order(trainable.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t index) {
    return keys_[indices.at(trainable[index].unsafeGetTensorImpl())];
  });
  return order;
}

StateDict GradientOrder::state_dict() const {
  return {{kKeys, at::tensor(at::IntArrayRef(keys_), at::kLong)}};
}

void GradientOrder::load_state_dict(const StateDict& state) {
  if (state.empty()) return;
  const at::Tensor keys = state.at(kKeys).cpu();
  TORCH_CHECK(keys.numel() == std::ssize(keys_), "a peer's model has ", keys.numel(),
              " parameters, but this one has ", keys_.size());
  std::copy_n(keys.const_data_ptr<int64_t>(), keys_.size(), keys_.begin());
  ++revision_;
}

}  // namespace lockstep::engine
