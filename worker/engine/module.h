#pragma once

#include <string>
#include <utility>
#include <vector>

#include "worker/engine/model.h"

namespace torch::nn {
class Module;
}

// What is asked of a torch::nn::Module. Its header is slow to compile, so it stays in module.cc.
namespace lockstep::engine {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// In the order of their registration. A shared one comes once.
NamedTensors DistinctParameters(const torch::nn::Module& module);

class ModuleModel final : public Model {
 public:
  explicit ModuleModel(torch::nn::Module& module) : module_(module) {}

  std::vector<at::Tensor> parameters() const override;
  std::vector<at::Tensor> buffers() const override;
  std::vector<std::string> names() const override;
  Undo EnterEvalMode() override;
  bool compiles() const override { return false; }

  StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override { copy_state(state, state_dict()); }

 private:
  torch::nn::Module& module_;
};

}  // namespace lockstep::engine
