#include "worker/state/layout.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <utility>

#include <ATen/ops/tensor.h>
#include <absl/log/absl_log.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "common/base/hash.h"

namespace lockstep::engine {
namespace {

// These are the keys of the state_dict. The keys of a write end in its tensor's name.
constexpr char kOrderKey[] = "order";
constexpr char kStructureKey[] = "structure";
constexpr char kBeforePrefix[] = "before/";
constexpr char kAfterPrefix[] = "after/";
constexpr char kUnsavedPrefix[] = "unsaved/";
constexpr std::string_view kEndOfName("\0", 1);

at::Tensor EncodeSpec(const TensorSpec& spec) {
  std::vector<int64_t> numbers{static_cast<int64_t>(spec.type)};
  numbers.insert(numbers.end(), spec.sizes.begin(), spec.sizes.end());
  return at::tensor(at::IntArrayRef(numbers), at::kLong);
}

TensorSpec DecodeSpec(const at::Tensor& encoded) {
  const int64_t* numbers = encoded.const_data_ptr<int64_t>();
  TensorSpec spec;
  spec.type = static_cast<at::ScalarType>(numbers[0]);
  spec.sizes.assign(numbers + 1, numbers + encoded.numel());
  return spec;
}

}  // namespace

void Layout::LearnOrder(std::vector<std::string> reached) {
  order_ = std::move(reached);
  ++revision_;
  ABSL_VLOG(1) << "learnt the order of " << order_.size() << " parameters' gradients";
}

std::vector<size_t> Layout::Sort(const NamedTensors& trainable) const {
  std::map<std::string_view, size_t> places;
  for (const std::string& name : order_) places.emplace(name, places.size());
  std::vector<size_t> order(trainable.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t index) {
    const auto found = places.find(trainable[index].first);
    return found == places.end() ? places.size() : found->second;
  });
  return order;
}

void Layout::LearnWrites(Writes writes, const ModelTensors& tensors) {
  writes_ = std::move(writes);
  structure_ = Structure(tensors);
  ++revision_;
  ABSL_VLOG(1) << "learnt the layout: the forward pass writes to " << writes_.size()
               << " tensors besides ordinary buffers";
}

std::string Layout::Structure(const ModelTensors& tensors) const {
  Hasher hasher;
  for (const auto& [name, parameter] : tensors.parameters) {
    const at::IntArrayRef sizes = parameter.sizes();
    hasher.Add(name)
        .Add(c10::toString(parameter.scalar_type()))
        .Add({reinterpret_cast<const char*>(sizes.data()), sizes.size() * sizeof(int64_t)});
  }
  for (const auto& [name, buffer] : tensors.buffers) {
    // A buffer that a forward pass adds does not count as a change of structure.
    const auto write = writes_.find(name);
    if (write == writes_.end() || write->second.before != TensorSpec())
      hasher.Add(name).Add(kEndOfName);
  }
  return hasher.Hex();
}

StateDict Layout::state_dict() const {
  StateDict state{{kOrderKey, CopyOfBytes(absl::StrJoin(order_, kEndOfName))},
                  {kStructureKey, CopyOfBytes(structure_)}};
  for (const auto& [name, write] : writes_) {
    state[kBeforePrefix + name] = EncodeSpec(write.before);
    state[kAfterPrefix + name] = EncodeSpec(write.after);
    if (write.unsaved) state[kUnsavedPrefix + name] = CopyOfBytes("");
  }
  return state;
}

void Layout::load_state_dict(const StateDict& state) {
  if (state.empty()) return;
  order_ = absl::StrSplit(BytesOf(state.at(kOrderKey)), kEndOfName, absl::SkipEmpty());
  structure_ = BytesOf(state.at(kStructureKey));
  writes_.clear();
  for (const auto& [key, encoded] : state) {
    if (!key.starts_with(kBeforePrefix)) continue;
    const std::string name(absl::StripPrefix(key, kBeforePrefix));
    writes_[name] = {.before = DecodeSpec(encoded),
                     .after = DecodeSpec(state.at(kAfterPrefix + name)),
                     .unsaved = state.contains(kUnsavedPrefix + name)};
  }
  ++revision_;
}

}  // namespace lockstep::engine
