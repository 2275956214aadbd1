#include "worker/engine/model.h"

#include <set>

#include <torch/nn/module.h>

namespace lockstep::engine {

NamedTensors TrainableParameters(const torch::nn::Module& module) {
  NamedTensors parameters;
  std::set<const c10::TensorImpl*> seen;
  for (const auto& item : module.named_parameters()) {
    if (item->requires_grad() && seen.insert(item->unsafeGetTensorImpl()).second) {
      parameters.emplace_back(item.key(), item.value());
    }
  }
  return parameters;
}

std::vector<at::Tensor> Model::parameters() const {
  std::vector<at::Tensor> parameters;
  for (auto& [name, parameter] : TrainableParameters(module_)) {
    parameters.push_back(std::move(parameter));
  }
  return parameters;
}

std::vector<at::Tensor> Model::buffers() const { return module_.buffers(); }

Undo Model::EnterEvalMode() {
  // Parents come before their children, whose modes may differ from theirs.
  std::vector<std::pair<torch::nn::Module*, bool>> modes;
  module_.apply(
      [&](torch::nn::Module& module) { modes.emplace_back(&module, module.is_training()); });
  module_.eval();
  return [modes] {
    for (const auto& [module, training] : modes) module->train(training);
  };
}

StateDict Model::state_dict() const {
  StateDict state;
  for (const auto& item : module_.named_parameters()) state.emplace(item.key(), item->detach());
  for (const auto& item : module_.named_buffers()) state.emplace(item.key(), item->detach());
  return state;
}

}  // namespace lockstep::engine
