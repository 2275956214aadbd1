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

// A vector that lies in several dense tensors of one type, each in the order of its memory.
using Pieces = std::vector<at::Tensor>;

// The order in which a sum's terms are added. They are numbered from 0, rank by rank.
struct Bracketing {
  struct Addition {
    int into;
    int from;
  };

  // One term from each member, added from the first rank to the last.
  static Bracketing InRankOrder(int size) {
    Bracketing order{.terms_by_rank = std::vector(size, 1)};
    for (int rank = 1; rank < size; ++rank) order.additions.push_back({0, rank});
    return order;
  }

  std::vector<int> terms_by_rank;
  // The last one gives the total.
  std::vector<Addition> additions;
};

// A sum over all members. Every term and result is cut into pieces alike.
struct Sum {
  // This member's, which are overwritten.
  std::vector<Pieces> terms;
  // It may be one of those.
  Pieces result;
  Bracketing bracketing;
};

// One collective on flat, contiguous tensors. Every member must start the same ones in one order.
struct Operation {
  enum class Kind : uint8_t { kAllReduce, kBroadcast, kAllToAll, kAllGather, kSum };

  // Sums in place.
  static Operation AllReduce(at::Tensor tensor) {
    return {.kind = Kind::kAllReduce, .output = std::move(tensor)};
  }
  static Operation Broadcast(at::Tensor tensor, int root) {
    return {.kind = Kind::kBroadcast, .output = std::move(tensor), .root = root};
  }
  // Only for members that all share memory.
  static Operation InMemory(Sum sum) { return {.kind = Kind::kSum, .sum = std::move(sum)}; }

  Kind kind;
  at::Tensor output;
  at::Tensor input;
  int root = 0;
  // For an all-to-all: the elements that come from and go to each rank.
  std::vector<int64_t> output_sizes;
  std::vector<int64_t> input_sizes;
  Sum sum;
};

// What came of connecting.
struct Connection {
  // All members do, so that they can take Operation::InMemory().
  bool shares_memory = false;
  // For the user.
  std::string warning;
};

// A connected communication library. It reports failure by throwing, as c10d does. One thread makes
// all calls but Interrupt(), from construction to destruction, and any of them may block.
class Backend {
 public:
  // Returns whether an operation is complete.
  using Poll = std::function<bool()>;

  virtual ~Backend() = default;

  // Returns whether it is connected, and has queued all that was started. Start() needs that.
  virtual bool Ready() { return true; }
  // May call `wake`, once and from any thread, when the operation is worth polling.
  virtual Poll Start(const Operation& operation, const std::function<void()>& wake) = 0;
  // Releases whatever is in flight, here and as far as possible on the peers.
  virtual void Abort() = 0;
  // Makes a Start() that waits for peers throw, now or later. It must not block.
  virtual void Interrupt() {}
  virtual Connection connection() const { return {}; }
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
  // It works as NCCL does on a GPU. The host runs ahead, so each wait for a value costs time. Two
  // ranks connect when they first send to each other. An abort takes a while, and once it has
  // returned nothing writes to the operations' tensors any more.
  bool uses_streams = false;
};

BackendKind Gloo();

// Members on one host add through a file without a name in `folder`, and `between_hosts` does the
// rest.
BackendKind WithSharedMemory(BackendKind between_hosts, std::string folder = "/dev/shm");

}  // namespace lockstep::collective
