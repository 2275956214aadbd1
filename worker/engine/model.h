#pragma once

#include <string>
#include <utility>
#include <vector>

#include "lockstep/stateful.h"
#include "worker/engine/runtime.h"

namespace torch::nn {
class Module;
}

// All that the engine asks of a torch::nn::Module. Its header is slow to compile, so it stays here.
namespace lockstep::engine {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// The parameters that take a gradient, in the order of their registration. A shared one comes once.
NamedTensors TrainableParameters(const torch::nn::Module& module);

class Model final : public Stateful {
 public:
  explicit Model(torch::nn::Module& module) : module_(module) {}

  std::vector<at::Tensor> parameters() const;
  std::vector<at::Tensor> buffers() const;
  [[nodiscard]] Undo EnterEvalMode();

  // Parameters and buffers, under the names that Python's state_dict gives them.
  StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override { copy_state(state, state_dict()); }

 private:
  torch::nn::Module& module_;
};

}  // namespace lockstep::engine
