#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include "common/net/address.h"
#include "common/net/reconnecting_stream.h"
#include "common/os/files.h"
#include "lockstep/v1/worker_service.grpc.pb.h"
#include "worker/daemon/lease_watchdog.h"

namespace lockstep::daemon {

// A worker's side of WorkerService. Only FetchCode() blocks its caller. It keeps what the
// coordinator has yet to hear for as long as that is away. Thread-safe.
class CoordinatorConnection {
 public:
  struct News {
    // The newest orders, if any came since the last call.
    std::optional<v1::AttachWorkerResponse> orders;
    // OK while connected; otherwise why not.
    absl::Status connection;
    // The coordinator has heard that this worker is draining.
    bool drain_heard = false;
    // When the NodeLease runs out, by LeaseClock(). It goes with the newest orders.
    int64_t lease_end = kEndlessLease;
  };

  // `self` has the worker's id, name, device and slots.
  CoordinatorConnection(const Address& coordinator, const Credentials& credentials,
                        v1::AttachWorkerRequest self);

  // Readable when there is news.
  int fd() const { return wake_.get(); }
  News TakeNews();

  void AddLine(v1::OutputLine line);
  // An end is only reported after the lines that were added before it.
  void SetProcess(const v1::TrainerProcess& process);
  void ForgetProcess(const std::string& trainer);
  void Drain();
  // Aborted means that the coordinator was not reached, and that it is worth another try.
  absl::StatusOr<v1::Code> FetchCode(const std::string& job);

 private:
  struct Entry {
    v1::TrainerProcess process;
    int64_t last_line = 0;
  };

  void Append(v1::OutputLine line) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  v1::AttachWorkerRequest Compose(bool first);
  void Receive(v1::AttachWorkerResponse orders);
  void OnBroken(const absl::Status& status);
  bool IsCoordinatorDown(const absl::Status& status, const v1::NodeLease& lease) const;
  void RenewIfCoordinatorIsDown(const absl::Status& status);

  const Address coordinator_;
  v1::WorkerService::Stub stub_;
  Descriptor wake_;

  absl::Mutex mutex_;
  v1::AttachWorkerRequest self_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Entry> processes_ ABSL_GUARDED_BY(mutex_);
  std::deque<v1::OutputLine> lines_ ABSL_GUARDED_BY(mutex_);
  size_t line_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t last_line_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t last_line_sent_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t lines_dropped_ ABSL_GUARDED_BY(mutex_) = 0;
  bool drain_sent_ ABSL_GUARDED_BY(mutex_) = false;
  v1::NodeLease lease_ ABSL_GUARDED_BY(mutex_);
  bool coordinator_down_ ABSL_GUARDED_BY(mutex_) = false;
  News news_ ABSL_GUARDED_BY(mutex_);

  // Last, so that its threads end before anything that they use.
  ReconnectingStream<v1::AttachWorkerRequest, v1::AttachWorkerResponse> conversation_;
};

}  // namespace lockstep::daemon
