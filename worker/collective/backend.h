#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/time/time.h>

#include "worker/collective/store.h"

// The interface to a communication library, and the collectives that it must offer. Other code
// reaches a backend only through a Group.
namespace lockstep::collective {

// One logical vector that is stored in several dense tensors of one type. Each tensor's elements
// count in the order of its memory.
using Pieces = std::vector<at::Tensor>;

// The order in which a sum's terms are added, which decides its rounding. A member may have any
// number of terms, and they are numbered from 0, rank by rank.
struct Bracketing {
  struct Addition {
    int into;
    int from;
  };

  // Returns the order for one term from each member, added from the first rank to the last.
  static Bracketing InRankOrder(int size) {
    Bracketing order{.terms_by_rank = std::vector(size, 1)};
    for (int rank = 1; rank < size; ++rank) order.additions.push_back({0, rank});
    return order;
  }

  // The number of terms that each rank has.
  std::vector<int> terms_by_rank;
  // The additions run in this order, and the last one gives the total.
  std::vector<Addition> additions;
};

// A sum over all members, with a fixed bracketing. Every term and the result are cut into pieces in
// the same way.
struct Sum {
  // These are this member's terms, which the sum overwrites.
  std::vector<Pieces> terms;
  // The result may be one of the terms.
  Pieces result;
  Bracketing bracketing;
};

// One collective on flat, contiguous tensors. Every member must start the same operations in the
// same order.
struct Operation {
  enum class Kind : uint8_t { kAllReduce, kBroadcast, kAllToAll, kAllGather, kSum };

  // Sums in place.
  static Operation AllReduce(at::Tensor tensor) {
    return {.kind = Kind::kAllReduce, .output = std::move(tensor)};
  }
  static Operation Broadcast(at::Tensor tensor, int root) {
    return {.kind = Kind::kBroadcast, .output = std::move(tensor), .root = root};
  }
  // Only a group whose members all share memory can run this.
  static Operation InMemory(Sum sum) { return {.kind = Kind::kSum, .sum = std::move(sum)}; }

  Kind kind;
  at::Tensor output;
  at::Tensor input;
  int root = 0;
  // An all-to-all receives this many elements from each rank, and sends that many to each.
  std::vector<int64_t> output_sizes;
  std::vector<int64_t> input_sizes;
  Sum sum;
};

// What a backend found out while connecting.
struct Connection {
  // True if all members share memory, so that they can run Operation::InMemory().
  bool shares_memory = false;
  // A warning for the user, if there is one.
  std::string warning;
};

// A connected communication library. It reports failure by throwing, as c10d does. One thread makes
// all calls but Interrupt(), from construction to destruction, and any of them may block.
class Backend {
 public:
  // Returns whether an operation is complete.
  using Poll = std::function<bool()>;

  virtual ~Backend() = default;

  // Returns whether the backend is connected, and has queued every operation that was started.
  // Start() may be called only then.
  virtual bool Ready() { return true; }
  // Starts an operation. The backend may call `wake`, once and from any thread, when the operation
  // is worth polling.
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
  // The device that the operations' tensors are on.
  c10::Device device = c10::kCPU;
  // How often the group polls a backend that never calls `wake`.
  absl::Duration poll_interval = absl::InfiniteDuration();
  // True if an operation may complete with garbage when some member aborts. The members then
  // confirm each result with a Vote.
  bool needs_vote = false;
  // True if the backend works as NCCL does on a GPU:
  // - The host runs ahead of the device, so each wait for a value costs time.
  // - Two ranks connect when they first send to each other.
  // - An abort takes a while, but once it has returned, nothing writes to the operations' tensors.
  bool uses_streams = false;
};

BackendKind Gloo();

// Returns a backend whose members on one host add through shared memory, which is an unnamed file
// in `folder`. `between_hosts` does the rest.
BackendKind WithSharedMemory(BackendKind between_hosts, std::string folder = "/dev/shm");

}  // namespace lockstep::collective
