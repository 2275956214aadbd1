#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/time/time.h>

#include "worker/collective/store.h"

namespace lockstep::collective {

// One collective on flat, contiguous tensors. Every member must start the same ones in one order.
struct Operation {
  enum class Kind : uint8_t { kAllReduce, kBroadcast, kAllToAll, kAllGather };

  // Sums in place.
  static Operation AllReduce(at::Tensor tensor) {
    return {.kind = Kind::kAllReduce, .output = std::move(tensor)};
  }
  static Operation Broadcast(at::Tensor tensor, int root) {
    return {.kind = Kind::kBroadcast, .output = std::move(tensor), .root = root};
  }

  Kind kind;
  at::Tensor output;
  at::Tensor input;
  int root = 0;
  // For an all-to-all: the elements that come from and go to each rank.
  std::vector<int64_t> output_sizes;
  std::vector<int64_t> input_sizes;
};

// A connected communication library. It reports failure by throwing, as c10d does. One thread makes
// all calls, from construction to destruction, and any of them may block.
class Backend {
 public:
  // Returns whether an operation is complete.
  using Poll = std::function<bool()>;

  virtual ~Backend() = default;

  // May call `wake` from any thread once the operation is worth polling.
  virtual Poll Start(const Operation& operation, const std::function<void()>& wake) = 0;
  // Releases whatever is in flight, here and as far as possible on the peers.
  virtual void Abort() = 0;
};

// A communication library, and what a Group must know in order to use it safely.
struct BackendKind {
  std::function<std::unique_ptr<Backend>(std::shared_ptr<Store>, const Membership&)> connect;
  // Where its tensors live.
  c10::Device device = c10::kCPU;
  // How often to poll a backend that never calls `wake`.
  absl::Duration poll_interval = absl::InfiniteDuration();
  // An operation may complete over garbage when some member aborts, so the members must vote.
  bool needs_vote = false;
};

BackendKind Gloo();

bool HasNccl();
// These two throw in a build without CUDA. Nccl() sets environment variables, so call it early.
BackendKind Nccl(c10::Device gpu);
std::string GpuModel(c10::Device gpu);

}  // namespace lockstep::collective
