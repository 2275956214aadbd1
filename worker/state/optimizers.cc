#include "lockstep/optimizers.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include "worker/state/module.h"

namespace lockstep {

Optimizer::Optimizer(const torch::nn::Module& model, std::vector<std::string> slots)
    : slots_(std::move(slots)) {
  for (auto& [name, parameter] : engine::DistinctParameters(model)) {
    if (!parameter.requires_grad()) continue;
    Entry& entry = entries_.emplace_back(Entry{.name = name, .parameter = parameter});
    for (const std::string& slot : slots_) {
      entry.slots.push_back(slot == "step" ? at::zeros({}, parameter.options().dtype(at::kFloat))
                                           : at::zeros_like(parameter));
    }
  }
}

void Optimizer::step(double lr) {
  const c10::NoGradGuard no_grad;
  std::map<at::ScalarType, Operands> by_type;
  for (const Entry& entry : entries_) {
    const at::Tensor& gradient = entry.parameter.grad();
    if (!gradient.defined()) continue;
    Operands& operands = by_type[entry.parameter.scalar_type()];
    operands.parameters.push_back(entry.parameter);
    // The fused kernels walk all operands in memory order.
    operands.gradients.push_back(gradient.strides() == entry.parameter.strides()
                                     ? gradient
                                     : at::zeros_like(entry.parameter).copy_(gradient));
    operands.slots.resize(slots_.size());
    for (size_t i = 0; i < slots_.size(); ++i) operands.slots[i].push_back(entry.slots[i]);
  }
  for (const auto& [type, operands] : by_type) update(operands, lr);
}

at::Tensor Optimizer::clip_grad_norm(double max_norm) {
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  for (const Entry& entry : entries_) {
    if (entry.parameter.grad().defined()) gradients.push_back(entry.parameter.grad());
  }
  if (gradients.empty()) return at::zeros({});
  at::Tensor norm = at::linalg_vector_norm(at::stack(at::_foreach_norm(gradients)));
  at::_foreach_mul_(gradients, norm.add(1e-6).reciprocal().mul(max_norm).clamp_max(1.0));
  return norm;
}

StateDict Optimizer::state_dict() const {
  StateDict state;
  for (const Entry& entry : entries_) {
    for (size_t i = 0; i < slots_.size(); ++i) state[entry.name + "." + slots_[i]] = entry.slots[i];
  }
  return state;
}

void Optimizer::load_state_dict(const StateDict& state) { copy_state(state, state_dict()); }

Sgd::Sgd(const torch::nn::Module& model, SgdOptions options)
    : Optimizer(model, std::vector<std::string>(options.momentum == 0 ? 0 : 1, "momentum_buffer")),
      options_(options) {}

void Sgd::update(const Operands& operands, double lr) {
  // Without dampening, a buffer of zeros makes the first step like any other.
  at::_fused_sgd_(operands.parameters, operands.gradients,
                  operands.slots.empty() ? at::TensorList() : at::TensorList(operands.slots[0]),
                  options_.weight_decay, options_.momentum, lr, /*dampening=*/0, options_.nesterov,
                  /*maximize=*/false, /*is_first_step=*/false);
}

AdamW::AdamW(const torch::nn::Module& model, AdamWOptions options)
    : Optimizer(model, {"exp_avg", "exp_avg_sq", "step"}), options_(std::move(options)) {}

void AdamW::update(const Operands& operands, double lr) {
  at::_foreach_add_(operands.slots[2], 1);
  at::_fused_adamw_(operands.parameters, operands.gradients, operands.slots[0], operands.slots[1],
                    /*max_exp_avg_sqs=*/{}, operands.slots[2], lr, options_.betas.first,
                    options_.betas.second, options_.weight_decay, options_.eps, /*amsgrad=*/false,
                    /*maximize=*/false);
}

double Schedule::at(int64_t step) const {
  if (step <= warmup_steps) {
    return lr * static_cast<double>(step) / static_cast<double>(warmup_steps);
  }
  if (!cosine_until) return lr;
  if (step > *cosine_until) return min_lr;
  const double done = static_cast<double>(step - 1 - warmup_steps) /
                      static_cast<double>(*cosine_until - warmup_steps);
  return min_lr + ((lr - min_lr) * (1 + std::cos(std::numbers::pi * done)) / 2);
}

}  // namespace lockstep
