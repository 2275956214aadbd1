#include "worker/state/model.h"

#include <algorithm>
#include <set>

#include <absl/strings/str_cat.h>

#include "worker/runtime/failure.h"
#include "worker/state/tensors.h"
#include "worker/torch_types.h"

namespace lockstep::engine {

at::Tensor FindTensor(const NamedTensors& sorted, const std::string& name) {
  const auto found = std::ranges::lower_bound(sorted, name, {}, &NamedTensors::value_type::first);
  return found != sorted.end() && found->first == name ? found->second : at::Tensor();
}

std::string NameOf(const NamedTensors& list, const at::Tensor& tensor) {
  const auto found =
      std::ranges::find_if(list, [&](const auto& named) { return named.second.is_same(tensor); });
  return found == list.end() ? "" : found->first;
}

void RequireOnDevice(const std::string& name, const at::Tensor& tensor, c10::Device device) {
  if (tensor.device() == device) return;
  FailJob(absl::StrCat("the model's ", name, " is on ", tensor.device().str(),
                       ", but this trainer's device is ", device.str(),
                       "; move the model to lockstep's device()"));
}

void Model::SetTensors(ModelTensors tensors) {
  for (NamedTensors* list : {&tensors.parameters, &tensors.buffers, &tensors.unsaved_buffers}) {
    std::ranges::sort(*list, {}, &NamedTensors::value_type::first);
  }
  std::set<const c10::TensorImpl*> seen;
  NamedTensors distinct;
  for (auto& named : tensors.parameters) {
    if (seen.insert(named.second.unsafeGetTensorImpl()).second)
      distinct.push_back(std::move(named));
  }
  tensors.parameters = std::move(distinct);
  std::erase_if(tensors.unsaved_buffers, [](const auto& named) {
    const at::Tensor& buffer = named.second;
    return buffer.layout() != at::kStrided || buffer.is_meta() || !NameOfType(buffer.scalar_type());
  });
  tensors_ = std::move(tensors);
  ++revision_;
}

StateDict UnsavedBuffers::state_dict() const {
  model_.Refresh();
  StateDict state;
  for (const auto& [name, buffer] : model_.tensors().unsaved_buffers) {
    state[name] = buffer.detach().resolve_conj().resolve_neg();
  }
  return state;
}

void UnsavedBuffers::load_state_dict(const StateDict& state) {
  model_.Refresh();
  for (const auto& [name, buffer] : model_.tensors().unsaved_buffers) {
    const auto found = state.find(name);
    if (found == state.end()) continue;
    const at::Tensor value = found->second.sizes() == buffer.sizes()
                                 ? found->second.to(buffer.device())
                                 : buffer.to(found->second.scalar_type());
    // The buffer may be an expanded view, which cannot be copied into.
    if (TensorSpec(buffer) != TensorSpec(value) || !SameBits(buffer, value))
      buffer.set_data(value.clone());
  }
}

}  // namespace lockstep::engine
