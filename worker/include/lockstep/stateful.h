#pragma once

#include <map>
#include <string>

#include <ATen/core/Tensor.h>

namespace lockstep {

using StateDict = std::map<std::string, at::Tensor>;

// Something that must outlive a trainer: it is saved in checkpoints and sent to trainers that join.
class Stateful {
 public:
  virtual ~Stateful() = default;

  // Returns the live tensors, not copies. Lockstep may write a received state straight into them,
  // and then calls load_state_dict().
  virtual StateDict state_dict() const = 0;

  // Loads what state_dict() returned on some trainer. The tensors may be on another device, and are
  // valid only during the call, so copy them.
  virtual void load_state_dict(const StateDict& state) = 0;
};

// Copies `source` into the tensors of `target`. Throws unless both have the same names and shapes.
void copy_state(const StateDict& source, const StateDict& target);

}  // namespace lockstep
