#pragma once

#include <string>

#include "worker/state/model.h"

namespace torch::nn {
class Module;
}

// What is asked of a torch::nn::Module. Its header is slow to compile, so it stays in module.cc.
namespace lockstep::engine {

// In the order of their registration. A shared one comes once.
NamedTensors DistinctParameters(const torch::nn::Module& module);

class ModuleModel final : public Model {
 public:
  explicit ModuleModel(torch::nn::Module& module) : module_(module) {}

  void Refresh() override;
  std::vector<std::string> names() const override;
  void SetBuffer(const std::string& name, const at::Tensor& tensor) override;
  Undo EnterEvalMode() override;
  bool compiles() const override { return false; }

  StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;

 private:
  torch::nn::Module& module_;
  // As the last Refresh() found them.
  NamedTensors parameters_;
  NamedTensors buffers_;
};

}  // namespace lockstep::engine
