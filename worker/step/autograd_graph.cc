#include "worker/step/autograd_graph.h"

#include <algorithm>
#include <typeinfo>
#include <unordered_set>
#include <utility>

#include <absl/strings/match.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace lockstep::engine {
namespace {

namespace autograd = torch::autograd;

class PostHook final : public autograd::FunctionPostHook {
 public:
  explicit PostHook(std::function<void()> call) : call_(std::move(call)) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    call_();
    return outputs;
  }

 private:
  std::function<void()> call_;
};

// torch.compile also makes a custom function, but that one does not count: all of its parameters
// are its inputs, so the graph shows them.
bool IsCustomFunction(const autograd::Node* node) {
  const std::string_view type = typeid(*node).name();
  return (absl::StrContains(type, "PyNode") || absl::StrContains(type, "CppNode")) &&
         node->name() != "CompiledFunctionBackward";
}

bool HasUsersHook(autograd::Node* node) {
  const auto is_users = [](const auto& hook) {
    return dynamic_cast<const PostHook*>(hook.get()) == nullptr;
  };
  return !node->tensor_pre_hooks().empty() || !node->pre_hooks().empty() ||
         !node->retains_grad_hooks().empty() || node->tensor_post_acc_grad_hooks() != nullptr ||
         std::ranges::any_of(node->post_hooks(), is_users);
}

}  // namespace

GradientHooks::GradientHooks(const std::vector<at::Tensor>& parameters,
                             const std::function<void(size_t)>& on_gradient) {
  for (size_t index = 0; index < parameters.size(); ++index) {
    // A parameter holds its accumulator weakly, so `unhook_` keeps the accumulator and its hook
    // alive.
    auto accumulator = autograd::impl::grad_accumulator(parameters[index]);
    const uintptr_t key = accumulator->add_post_hook(
        std::make_unique<PostHook>([on_gradient, index] { on_gradient(index); }));
    accumulators_.push_back(accumulator.get());
    unhook_.emplace_back([accumulator, key] { accumulator->del_post_hook(key); });
  }
}

GradientHooks::~GradientHooks() {
  for (const auto& unhook : unhook_) unhook();
}

bool GradientHooks::StillWatches(const std::vector<at::Tensor>& parameters) const {
  return std::ranges::equal(parameters, accumulators_, {}, [](const at::Tensor& parameter) {
    return static_cast<const void*>(autograd::impl::try_get_grad_accumulator(parameter).get());
  });
}

GradientHooks::GraphInfo GradientHooks::Inspect(const at::Tensor& loss) const {
  if (!loss.grad_fn()) return {};
  std::vector<autograd::Node*> nodes{loss.grad_fn().get()};
  std::unordered_set<const void*> seen{nodes[0]};
  for (size_t next = 0; next < nodes.size(); ++next) {
    for (const autograd::Edge& edge : nodes[next]->next_edges()) {
      autograd::Node* node = edge.function.get();
      if (node != nullptr && seen.insert(node).second) nodes.push_back(node);
    }
  }
  if (std::ranges::any_of(nodes, IsCustomFunction)) return {.runs_users_code = true};
  GraphInfo graph{.runs_users_code = std::ranges::any_of(nodes, HasUsersHook)};
  for (size_t index = 0; index < accumulators_.size(); ++index) {
    if (!seen.contains(accumulators_[index])) graph.unreached.push_back(index);
  }
  return graph;
}

}  // namespace lockstep::engine
