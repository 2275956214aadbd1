#include "worker/state/module.h"

#include <algorithm>
#include <ranges>
#include <set>

#include <ATen/ops/empty.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/nn/module.h>

#include "common/base/status.h"
#include "worker/runtime/failure.h"
#include "worker/state/tensors.h"

namespace lockstep::engine {

NamedTensors DistinctParameters(const torch::nn::Module& module) {
  NamedTensors parameters;
  std::set<const c10::TensorImpl*> seen;
  for (const auto& item : module.named_parameters()) {
    if (item->defined() && seen.insert(item->unsafeGetTensorImpl()).second) {
      parameters.emplace_back(item.key(), item.value());
    }
  }
  return parameters;
}

void ModuleModel::Refresh() {
  const auto update = [](NamedTensors& known, const auto& found) {
    const auto same = [](const auto& named, const auto& item) {
      return named.first == item.key() && named.second.is_same(item.value());
    };
    auto defined =
        found.items() | std::views::filter([](const auto& item) { return item->defined(); });
    if (std::ranges::equal(known, defined, same)) return false;
    known.clear();
    for (const auto& item : defined) known.push_back(item.pair());
    return true;
  };
  const bool new_parameters = update(parameters_, module_.named_parameters());
  if (update(buffers_, module_.named_buffers()) || new_parameters) {
    SetTensors({.parameters = parameters_, .buffers = buffers_});
  }
}

void ModuleModel::SetBuffer(const std::string& name, const at::Tensor& /*tensor*/) {
  FailJob("the forward pass has registered the buffer " + name +
          "; register it in the constructor, with a size of 0 if that is not known yet");
}

Undo ModuleModel::EnterEvalMode() {
  // Parents come before their children, whose modes may differ from theirs.
  std::vector<std::pair<torch::nn::Module*, bool>> modes;
  module_.apply(
      [&](torch::nn::Module& module) { modes.emplace_back(&module, module.is_training()); });
  module_.eval();
  return [modes] {
    for (const auto& [module, training] : modes) module->train(training);
  };
}

std::vector<std::string> ModuleModel::names() const {
  std::vector<std::string> names = module_.named_parameters().keys();
  for (const auto& buffer : module_.named_buffers()) names.push_back(buffer.key());
  return names;
}

// libtorch's unpickler can only build tensors and plain values, as it is given no way to find a
// class.
absl::StatusOr<StateDict> ModuleModel::Unpickle(std::string_view file) const {
  try {
    const c10::IValue loaded = torch::jit::pickle_load({file.begin(), file.end()});
    StateDict tensors;
    for (const auto& entry : loaded.toGenericDict()) {
      const at::Tensor tensor = entry.value().toTensor().detach();
      // The unpickler trusts the file's shapes, and as_strided() checks them against the storage.
      tensors[entry.key().toStringRef()] =
          tensor.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset()).cpu();
    }
    return tensors;
  } catch (const std::exception&) {
    return BadInput(
        "it is damaged, or is no plain dict of tensors, which is all that a C++ trainer reads; "
        "write it with torch.save(dict(model.state_dict()), ...), or as a .safetensors file");
  }
}

StateDict ModuleModel::state_dict() const {
  StateDict state;
  for (const auto& tensors : {module_.named_parameters(), module_.named_buffers()}) {
    for (const auto& item : tensors) {
      if (item->defined()) state.emplace(item.key(), item->detach());
    }
  }
  return state;
}

// The program may have cast or resized a tensor in a step that this trainer did not run.
void ModuleModel::load_state_dict(const StateDict& state) {
  for (const auto& tensors : {module_.named_parameters(), module_.named_buffers()}) {
    for (const auto& item : tensors) {
      const auto found = state.find(item.key());
      if (found == state.end() || !item->defined() ||
          TensorSpec(found->second) == TensorSpec(*item))
        continue;
      item->set_data(
          at::empty(found->second.sizes(), found->second.options().device(item->device())));
    }
  }
  copy_state(state, state_dict());
}

}  // namespace lockstep::engine
