#pragma once

#include <string>
#include <vector>

#include "lockstep/stateful.h"
#include "worker/engine/runtime.h"

namespace lockstep::engine {

// All that the engine asks of a model, in whichever language. Its state_dict holds the parameters
// and buffers under the names that PyTorch gives them.
class Model : public Stateful {
 public:
  // In the order of their registration, frozen ones too. A shared one comes once.
  virtual std::vector<at::Tensor> parameters() const = 0;
  // Those in the state_dict. A forward pass may replace them with other tensors.
  virtual std::vector<at::Tensor> buffers() const = 0;
  // The keys of the state_dict, in the order of their registration.
  virtual std::vector<std::string> names() const = 0;
  [[nodiscard]] virtual Undo EnterEvalMode() = 0;
  // Whether its first pass in each mode is slow.
  virtual bool compiles() const = 0;
};

}  // namespace lockstep::engine
