#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/stateful.h"

namespace lockstep::engine {

// The order in which a backward pass reaches the model's parameters, which decides their buckets.
//
// Each trainer sees an order in its warm-up, and that may depend on its data. So the order goes to
// a joiner with the state: all who hold a job's state have the order of the trainer that restored
// it.
class GradientOrder final : public Stateful {
 public:
  // `parameters` are all the model's, frozen ones too.
  explicit GradientOrder(std::vector<at::Tensor> parameters);

  // Those that the pass did not reach come last, in the reverse of their registration.
  void Learn(const std::vector<at::Tensor>& reached);
  // The indices of `trainable`, in this order.
  std::vector<size_t> Sort(const std::vector<at::Tensor>& trainable) const;
  // Changes whenever the order may have.
  int64_t revision() const { return revision_; }

  StateDict state_dict() const override;
  // A checkpoint has no order, and leaves this one as it is.
  void load_state_dict(const StateDict& state) override;

 private:
  const std::vector<at::Tensor> parameters_;
  // The parameters sort by these.
  std::vector<int64_t> keys_;
  int64_t revision_ = 0;
};

}  // namespace lockstep::engine
