#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

// What the engine needs from autograd beyond backward(). Autograd's headers are slow to compile,
// and its pointer types change between versions, so only autograd_graph.cc includes them.
namespace lockstep::engine {

// Hooks into the autograd nodes that accumulate some parameters' gradients, and removes the hooks
// when it is destroyed. Not thread-safe.
class GradientHooks {
 public:
  // `on_gradient` gets a parameter's index whenever autograd has added to its .grad. It runs on the
  // thread and the stream of that addition.
  GradientHooks(const std::vector<at::Tensor>& parameters,
                const std::function<void(size_t)>& on_gradient);
  GradientHooks(const GradientHooks&) = delete;
  GradientHooks& operator=(const GradientHooks&) = delete;
  ~GradientHooks();

  // Returns whether the hooks are still on these parameters' accumulators. Casting or moving a
  // parameter gives it a new accumulator, even if the change is then undone.
  bool StillWatches(const std::vector<at::Tensor>& parameters) const;

  // What the graph of a loss shows about its backward pass.
  struct GraphInfo {
    // The indices of the parameters that the pass will not reach. The list is empty if the graph
    // has a custom function, which may start a pass of its own, as reentrant checkpointing does.
    std::vector<size_t> unreached;
    // True if a hook or a custom function will see gradients. Such code need not be linear in them.
    bool runs_users_code = false;
  };
  GraphInfo Inspect(const at::Tensor& loss) const;

 private:
  std::vector<const void*> accumulators_;
  std::vector<std::function<void()>> unhook_;
};

}  // namespace lockstep::engine
