#include "worker/engine/autograd_graph.h"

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

// What torch.compile makes is a custom function too, but all of its parameters are its inputs.
bool RunsUsersCode(const autograd::Node& node) {
  const std::string_view type = typeid(node).name();
  return (absl::StrContains(type, "PyNode") || absl::StrContains(type, "CppNode")) &&
         node.name() != "CompiledFunctionBackward";
}

}  // namespace

GradientHooks::GradientHooks(const std::vector<at::Tensor>& parameters,
                             const std::function<void(size_t)>& on_gradient) {
  for (size_t index = 0; index < parameters.size(); ++index) {
    // A parameter holds its accumulator weakly, so the hook lasts only while this does.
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

std::vector<size_t> GradientHooks::Unreached(const at::Tensor& loss) const {
  if (!loss.grad_fn()) return {};
  std::vector<const autograd::Node*> nodes{loss.grad_fn().get()};
  std::unordered_set<const void*> seen{nodes[0]};
  for (size_t next = 0; next < nodes.size(); ++next) {
    for (const autograd::Edge& edge : nodes[next]->next_edges()) {
      const autograd::Node* node = edge.function.get();
      if (node != nullptr && seen.insert(node).second) nodes.push_back(node);
    }
  }
  std::vector<size_t> unreached;
  for (size_t index = 0; index < accumulators_.size(); ++index) {
    if (!seen.contains(accumulators_[index])) unreached.push_back(index);
  }
  const auto is_opaque = [](const autograd::Node* node) { return RunsUsersCode(*node); };
  if (!unreached.empty() && std::ranges::any_of(nodes, is_opaque)) return {};
  return unreached;
}

}  // namespace lockstep::engine
