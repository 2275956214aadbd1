#pragma once

#include <optional>
#include <thread>

#include <absl/synchronization/mutex.h>

#include "checkpoint/claim.h"
#include "checkpoint/storage_watchdog.h"
#include "common/base/text.h"
#include "common/job/fingerprint.h"
#include "worker/protocol/folder_protocol.h"
#include "worker/state/snapshot.h"

namespace lockstep::engine {

// Writes, marks and prunes the job's checkpoints whenever this trainer owns their folder. It does
// so on a thread of its own, so training only pauses for a snapshot, and it gives up any call to
// the storage that hangs. It is thread-safe.
class CheckpointWriter {
 public:
  // `fingerprint` goes into each manifest. `reporter` must be thread-safe, and outlive the writer.
  CheckpointWriter(Reporter& reporter, JobFingerprint fingerprint);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  ~CheckpointWriter();

  // The writer must be given all orders.
  void OnOrders(const v1::TrainerOrders& orders);
  // Starts writing the snapshot, of the state at `position`, under the orders' lease.
  void Write(const v1::CheckpointOrders& orders, const v1::Position& position, Snapshot snapshot);

 private:
  struct PendingWrite {
    v1::CheckpointOrders orders;
    v1::Position position;
    Snapshot snapshot;
  };

  void Run();
  // Returns an error, and ends the job, if an earlier job turns out to be using the folder still.
  absl::Status CheckForRival(const v1::CheckpointOrders& orders);
  void Perform(PendingWrite write);

  const JobFingerprint fingerprint_;

  // Only the writer's thread uses these.
  FolderProtocol protocol_;
  std::optional<checkpoint::RivalWatch> rivals_;
  // Each write that hangs keeps its snapshot in memory, so few may.
  checkpoint::StorageWatchdog writes_{2};
  checkpoint::StorageWatchdog chores_{16};

  absl::Mutex mutex_;
  v1::CheckpointOrders orders_ ABSL_GUARDED_BY(mutex_);
  bool orders_changed_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<PendingWrite> write_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace lockstep::engine
