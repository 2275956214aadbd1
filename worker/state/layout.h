#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "worker/state/model.h"
#include "worker/state/tensors.h"

namespace lockstep::engine {

// What a warm-up has shown of a model, by name, and which decides where a tensor goes in a step's
// reduction.
//
// Each trainer has a warm-up of its own, and what it sees may depend on its data and state. So the
// layout goes to a joiner with the state: all who hold a job's state have the same.
class Layout final : public Stateful {
 public:
  // What a forward pass does to a tensor. The two differ if it takes its shape there.
  struct Write {
    Form before;
    Form after;
    // It is a buffer with persistent=False.
    bool unsaved = false;
  };
  using Writes = std::map<std::string, Write>;

  // `reached` are the parameters in the order in which a backward pass has reached them.
  void LearnOrder(std::vector<std::string> reached);
  // The indices of `trainable` in that order. The others come last, from the last to the first.
  std::vector<size_t> Sort(const NamedTensors& trainable) const;

  // It leaves out the buffers of the state_dict that keep their form, which any pass may write to.
  const Writes& writes() const { return writes_; }
  void LearnWrites(Writes writes, const ModelTensors& tensors);
  // Whether the writes were learnt from a model of this structure.
  bool Fits(const ModelTensors& tensors) const { return Structure(tensors) == structure_; }

  // Changes whenever the layout may have.
  int64_t revision() const { return revision_; }

  StateDict state_dict() const override;
  // A checkpoint has no layout, and leaves this one as it is.
  void load_state_dict(const StateDict& state) override;

 private:
  // A hash of the tensors' names, and of the parameters' forms.
  std::string Structure(const ModelTensors& tensors) const;

  std::vector<std::string> order_;
  Writes writes_;
  std::string structure_;
  int64_t revision_ = 0;
};

}  // namespace lockstep::engine
