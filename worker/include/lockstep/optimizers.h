#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/stateful.h"

namespace torch::nn {
class Module;
}

namespace lockstep {

// An optimizer that updates all of a model's parameters with one fused kernel. It computes what its
// namesake in torch.optim does, and like it leaves a parameter without a gradient alone.
class Optimizer : public Stateful {
 public:
  // Updates with learning rate `lr`. The rate is no part of the state: derive it from the step.
  void step(double lr);

  // Scales all gradients by one factor, so that their joint norm is at most `max_norm`. Returns the
  // norm before that, without waiting for the device.
  at::Tensor clip_grad_norm(double max_norm);

  // The tensors are named PARAMETER.SLOT, as in "fc.weight.exp_avg".
  StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;

 protected:
  // Parameters of one type, with their gradients and with one list for each of the slots.
  struct Operands {
    std::vector<at::Tensor> parameters;
    std::vector<at::Tensor> gradients;
    std::vector<std::vector<at::Tensor>> slots;
  };

  // Keeps a tensor of zeros for each parameter and slot. The slot "step" is a scalar.
  Optimizer(const torch::nn::Module& model, std::vector<std::string> slots);
  virtual void update(const Operands& operands, double lr) = 0;

 private:
  struct Entry {
    std::string name;
    at::Tensor parameter;
    std::vector<at::Tensor> slots;
  };

  std::vector<std::string> slots_;
  std::vector<Entry> entries_;
};

struct SgdOptions {
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

class Sgd final : public Optimizer {
 public:
  explicit Sgd(const torch::nn::Module& model, SgdOptions options = {});

 private:
  void update(const Operands& operands, double lr) override;

  SgdOptions options_;
};

struct AdamWOptions {
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0.01;
};

class AdamW final : public Optimizer {
 public:
  explicit AdamW(const torch::nn::Module& model, AdamWOptions options = {});

 private:
  void update(const Operands& operands, double lr) override;

  AdamWOptions options_;
};

// A learning rate that follows from the step's number alone, so no change of membership affects it.
struct Schedule {
  // Returns the rate of `step`, which counts from 1. The rate rises linearly to `lr` at step
  // `warmup_steps`.
  double at(int64_t step) const;

  double lr = 0;
  int64_t warmup_steps = 0;
  // If set, the rate then falls along a half cosine, and is `min_lr` once this many steps are done.
  std::optional<int64_t> cosine_until;
  double min_lr = 0;
};

}  // namespace lockstep
