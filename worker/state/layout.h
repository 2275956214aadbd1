#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "worker/state/model.h"
#include "worker/state/tensors.h"

namespace lockstep::engine {

// What a warm-up has shown about a model: the order in which its gradients become ready, and the
// tensors that its forward pass writes to. Together these decide where each tensor goes in a step's
// reduction.
//
// Each trainer has a warm-up of its own, and what it sees may depend on its data and state. So a
// joining trainer receives the layout with the state, and all trainers that hold a job's state have
// the same layout. Not thread-safe.
class Layout final : public Stateful {
 public:
  // What a forward pass does to one tensor. `before` and `after` differ if the pass gives the
  // tensor its type or shape.
  struct Write {
    TensorSpec before;
    TensorSpec after;
    // True for a buffer with persistent=False.
    bool unsaved = false;
  };
  using Writes = std::map<std::string, Write>;

  // `reached` names the parameters in the order in which a backward pass has reached them.
  void LearnOrder(std::vector<std::string> reached);
  // Returns the indices of `trainable` in the learnt order. Parameters that were not reached come
  // at the end, from the last to the first.
  std::vector<size_t> Sort(const NamedTensors& trainable) const;

  // The writes leave out the state_dict's buffers that keep their type and shape, since any pass
  // may write to those.
  const Writes& writes() const { return writes_; }
  void LearnWrites(Writes writes, const ModelTensors& tensors);
  // Returns whether the writes were learnt from a model of this structure.
  bool Fits(const ModelTensors& tensors) const { return Structure(tensors) == structure_; }

  // Returns a number that changes whenever the layout may have changed.
  int64_t revision() const { return revision_; }

  StateDict state_dict() const override;
  // An empty `state`, which is what a checkpoint gives, leaves the layout as it is.
  void load_state_dict(const StateDict& state) override;

 private:
  // Returns a hash of the tensors' names, and of the parameters' types and shapes.
  std::string Structure(const ModelTensors& tensors) const;

  std::vector<std::string> order_;
  Writes writes_;
  std::string structure_;
  int64_t revision_ = 0;
};

}  // namespace lockstep::engine
