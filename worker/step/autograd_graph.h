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

  // Casting or moving a parameter gives it a new accumulator, even if it is then put back.
  bool StillWatches(const std::vector<at::Tensor>& parameters) const;

  // What a backward pass will meet.
  struct Survey {
    // The parameters that it will not reach. None is named if the graph has a custom function,
    // which may start a pass of its own, as reentrant checkpointing does.
    std::vector<size_t> unreached;
    // A hook or a custom function will see gradients, and need not be linear in them.
    bool runs_users_code = false;
  };
  Survey Look(const at::Tensor& loss) const;

 private:
  std::vector<const void*> accumulators_;
  std::vector<std::function<void()>> unhook_;
};

}  // namespace lockstep::engine
