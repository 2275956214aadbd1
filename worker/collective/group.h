#pragma once

#include <memory>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "worker/collective/backend.h"

namespace lockstep::collective {

// One generation's process group. No call on it waits for a peer once Abort() has been called.
//
// Neither Gloo nor NCCL offers that by itself: they can block while connecting, while aborting and
// while being destroyed, and NCCL forbids calls from two threads. So the backend lives on a thread
// of its own, which cleans up in the background after the Group is destroyed. Thread-safe.
class Group {
 public:
  // Starts connecting. The first Wait() also waits for that.
  Group(const BackendKind& kind, std::shared_ptr<Store> store, const Membership& self);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  int rank() const { return rank_; }
  int size() const { return size_; }
  c10::Device device() const { return device_; }
  // This is BackendKind::uses_streams.
  bool uses_streams() const { return uses_streams_; }
  // The result is valid once the first Wait() has succeeded. A lone member on a CPU counts as
  // sharing memory.
  Connection connection() const;

  // Returns at once. The operation begins after the work that is queued on the caller's stream.
  void Start(Operation operation);

  // Makes the caller's later work come after the started operations. For a GPU that orders its
  // stream, and the host does not wait for the device. The results may be garbage until Wait() has
  // succeeded.
  absl::Status Fence();

  // Waits until every started operation has its true result, and the work that is queued on the
  // caller's stream is done. All members must call this equally often. A profile shows it as
  // "lockstep::wait".
  //
  // After an error from Fence() or Wait() the group is finished, and the backend may go on writing
  // to the operations' tensors. If the backend uses streams, those writes end with the clean-up
  // (see AwaitCleanUp). Otherwise never use the tensors again.
  absl::Status Wait();

  // Returns the error that finished the group, if any.
  absl::Status status() const;

  // Finishes the group with Cancelled.
  void Abort();

  // Waits until the threads of all destroyed groups have ended, as they should before the process
  // does. Returns whether they have.
  static bool AwaitCleanUp(absl::Duration timeout);

 private:
  class BackendThread;

  const int rank_;
  const int size_;
  const c10::Device device_;
  const bool uses_streams_;
  const std::shared_ptr<BackendThread> backend_thread_;
};

}  // namespace lockstep::collective
