#include "worker/engine/module.h"

#include <set>

#include <torch/nn/module.h>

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

std::vector<at::Tensor> ModuleModel::parameters() const {
  std::vector<at::Tensor> parameters;
  for (auto& [name, parameter] : DistinctParameters(module_)) {
    parameters.push_back(std::move(parameter));
  }
  return parameters;
}

std::vector<at::Tensor> ModuleModel::buffers() const {
  std::vector<at::Tensor> buffers = module_.buffers();
  std::erase_if(buffers, [](const at::Tensor& buffer) { return !buffer.defined(); });
  return buffers;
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

StateDict ModuleModel::state_dict() const {
  StateDict state;
  for (const auto& tensors : {module_.named_parameters(), module_.named_buffers()}) {
    for (const auto& item : tensors) {
      if (item->defined()) state.emplace(item.key(), item->detach());
    }
  }
  return state;
}

}  // namespace lockstep::engine
