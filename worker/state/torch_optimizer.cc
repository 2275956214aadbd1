// libtorch can only write an optimizer to a TorchScript archive, and reading such an archive may
// run code. So this file lists the fields of each optimizer's state itself.

#include "worker/state/torch_optimizer.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <absl/strings/str_cat.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "worker/runtime/failure.h"

namespace lockstep::engine {
namespace {

namespace optim = torch::optim;

template <typename Visit>
void EachField(optim::SGDParamState& state, Visit visit) {
  visit("momentum_buffer", state.momentum_buffer());
}

template <typename Visit>
void EachField(optim::AdagradParamState& state, Visit visit) {
  visit("step", state.step());
  visit("sum", state.sum());
}

template <typename Visit>
void EachField(optim::RMSpropParamState& state, Visit visit) {
  visit("step", state.step());
  visit("square_avg", state.square_avg());
  visit("momentum_buffer", state.momentum_buffer());
  visit("grad_avg", state.grad_avg());
}

template <typename AdamState, typename Visit>
void EachField(AdamState& state, Visit visit) {
  visit("step", state.step());
  visit("exp_avg", state.exp_avg());
  visit("exp_avg_sq", state.exp_avg_sq());
  visit("max_exp_avg_sq", state.max_exp_avg_sq());
}

at::Tensor AsTensor(int64_t count) { return at::scalar_tensor(count, at::kLong); }
at::Tensor AsTensor(const at::Tensor& tensor) { return tensor; }

void Assign(int64_t& count, const at::Tensor& value, const at::Tensor& /*parameter*/) {
  count = value.item<int64_t>();
}
void Assign(at::Tensor& tensor, const at::Tensor& value, const at::Tensor& parameter) {
  // A tensor that a transfer has put on a GPU may be kept as it is, and there may be no room for a
  // copy.
  const bool keeps = !value.is_cpu() && value.device() == parameter.device() &&
                     value.scalar_type() == parameter.scalar_type() &&
                     value.strides() == parameter.strides();
  tensor = keeps ? value : at::empty_like(parameter).copy_(value);
}

// Presents an optimizer's state under Python's names, such as "state.3.exp_avg" and
// "param_groups.0.lr".
template <typename ParamState>
class Adapter final : public Stateful {
 public:
  explicit Adapter(optim::Optimizer& optimizer) : optimizer_(optimizer) {}

  StateDict state_dict() const override {
    StateDict tensors;
    for (int groups = 0, index = 0; const auto& group : optimizer_.param_groups()) {
      tensors[RateName(groups++)] = at::scalar_tensor(group.options().get_lr(), at::kDouble);
      for (const at::Tensor& parameter : group.params()) {
        const std::string prefix = Prefix(index++);
        const auto found = optimizer_.state().find(parameter.unsafeGetTensorImpl());
        if (found == optimizer_.state().end()) continue;
        EachField(static_cast<ParamState&>(*found->second), [&](const char* name, auto& field) {
          if (at::Tensor tensor = AsTensor(field); tensor.defined())
            tensors[prefix + name] = std::move(tensor);
        });
      }
    }
    return tensors;
  }

  void load_state_dict(const StateDict& tensors) override {
    const c10::NoGradGuard no_grad;
    for (int groups = 0, index = 0; auto& group : optimizer_.param_groups()) {
      group.options().set_lr(tensors.at(RateName(groups++)).template item<double>());
      for (const at::Tensor& parameter : group.params()) {
        const std::string prefix = Prefix(index++);
        auto state = std::make_unique<ParamState>();
        bool stepped = false;
        EachField(*state, [&](const char* name, auto& field) {
          const auto found = tensors.find(prefix + name);
          if (found == tensors.end()) return;
          Assign(field, found->second, parameter);
          stepped = true;
        });
        optimizer_.state().erase(parameter.unsafeGetTensorImpl());
        if (stepped) optimizer_.state()[parameter.unsafeGetTensorImpl()] = std::move(state);
      }
    }
  }

 private:
  static std::string RateName(int group) { return absl::StrCat("param_groups.", group, ".lr"); }
  static std::string Prefix(int parameter) { return absl::StrCat("state.", parameter, "."); }

  optim::Optimizer& optimizer_;
};

}  // namespace

std::unique_ptr<Stateful> StateOf(optim::Optimizer& optimizer) {
  // The type must match exactly, because a subclass may keep a state of its own.
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(optim::SGD)) return std::make_unique<Adapter<optim::SGDParamState>>(optimizer);
  if (type == typeid(optim::Adam))
    return std::make_unique<Adapter<optim::AdamParamState>>(optimizer);
  if (type == typeid(optim::AdamW))
    return std::make_unique<Adapter<optim::AdamWParamState>>(optimizer);
  if (type == typeid(optim::RMSprop))
    return std::make_unique<Adapter<optim::RMSpropParamState>>(optimizer);
  if (type == typeid(optim::Adagrad))
    return std::make_unique<Adapter<optim::AdagradParamState>>(optimizer);
  FailJob(absl::StrCat(
      "the state of a ", c10::demangle(type.name()),
      " is unknown; use SGD, Adam, AdamW, RMSprop or Adagrad, or give the Run a Stateful"));
}

}  // namespace lockstep::engine
