#pragma once

#include <string>

#include "worker/runtime/undo.h"
#include "worker/state/model.h"

namespace torch::nn {
class Module;
}

// Adapts a torch::nn::Module to the engine. Its header is slow to compile, so only module.cc
// includes it.
namespace lockstep::engine {

// Returns the parameters in the order of their registration. A shared parameter comes once.
NamedTensors DistinctParameters(const torch::nn::Module& module);

// The Model of a C++ program. The module must outlive this object.
class ModuleModel final : public Model {
 public:
  explicit ModuleModel(torch::nn::Module& module) : module_(module) {}

  void Refresh() override;
  std::vector<std::string> names() const override;
  void SetBuffer(const std::string& name, const at::Tensor& tensor) override;
  Undo EnterEvalMode() override;
  bool compiles() const override { return false; }
  absl::StatusOr<StateDict> Unpickle(std::string_view file) const override;

  StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;

 private:
  torch::nn::Module& module_;
  // These are the module's tensors as the last Refresh() found them.
  NamedTensors parameters_;
  NamedTensors buffers_;
};

}  // namespace lockstep::engine
