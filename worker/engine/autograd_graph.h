#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

// What the engine asks of autograd beyond backward(). Its headers are slow to compile, and its
// pointer types change between versions, so they stay in autograd_graph.cc.
namespace lockstep::engine {

// Watches the nodes that accumulate some parameters' gradients.
class GradientHooks {
 public:
  // `on_gradient` gets a parameter's index whenever its .grad has been added to, on the thread and
  // the stream of that addition.
  GradientHooks(const std::vector<at::Tensor>& parameters,
                const std::function<void(size_t)>& on_gradient);
  GradientHooks(const GradientHooks&) = delete;
  GradientHooks& operator=(const GradientHooks&) = delete;
  ~GradientHooks();

  // The parameters that a backward pass from `loss` will not reach. None is named if the graph has
  // a custom function, which may start a pass of its own, as reentrant checkpointing does.
  std::vector<size_t> Unreached(const at::Tensor& loss) const;

 private:
  std::vector<const void*> accumulators_;
  std::vector<std::function<void()>> unhook_;
};

}  // namespace lockstep::engine
