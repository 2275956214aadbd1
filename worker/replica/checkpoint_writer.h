#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <absl/synchronization/mutex.h>

#include "checkpoint/claim.h"
#include "checkpoint/store.h"
#include "checkpoint/watchdog.h"
#include "worker/rpc/coordinator_client.h"
#include "worker/state/snapshot.h"

namespace lockstep::engine {

// Does the work of the checkpoint folder's owner, whenever this trainer is that: it writes, marks
// and prunes on a thread of its own, and gives up a call that hangs. Training only pauses for the
// snapshot.
class CheckpointWriter {
 public:
  // `definition` goes into each manifest. `control` must outlive the saver.
  CheckpointWriter(CoordinatorClient& control, JobFingerprint definition,
                   std::function<Snapshot()> take_snapshot);
  ~CheckpointWriter();

  // Must see all orders. Thread-safe.
  void Follow(const v1::TrainerOrders& orders);

  // The rest is for the training thread, at moments when the state is whole and at `position`.

  // Saves if this step is due, or if an earlier one was and had to be put off.
  void AfterStep(const v1::Position& position);
  // Whether `orders` hold a lease that has not been used.
  bool CanSave(const v1::TrainerOrders& orders) const;
  void Save(const v1::CheckpointOrders& orders, const v1::Position& position);

 private:
  struct Write {
    v1::CheckpointOrders orders;
    v1::Position position;
    Snapshot snapshot;
  };

  void Run();
  // Returns an error, and ends the job, if an earlier job turns out to be using the folder still.
  absl::Status CheckForRival(const v1::CheckpointOrders& orders);
  void Perform(Write write);
  void TidyUp(const v1::CheckpointOrders& orders);

  CoordinatorClient& control_;
  const JobFingerprint definition_;
  const std::function<Snapshot()> take_snapshot_;

  // The training thread's.
  std::string used_lease_;
  bool overdue_ = false;
  // The saver thread's.
  v1::CheckpointOrders tidied_;
  // Leases whose folders could not be removed yet.
  std::vector<std::string> unpruned_;
  std::optional<checkpoint::RivalWatch> rivals_;
  // Each write that hangs keeps its snapshot in memory, so few may.
  checkpoint::Watchdog writes_{2};
  checkpoint::Watchdog chores_{16};

  absl::Mutex mutex_;
  v1::CheckpointOrders orders_ ABSL_GUARDED_BY(mutex_);
  bool orders_changed_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<Write> write_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

// A checkpoint has this fact unless its run's shuffle is stored. A release that does not know the
// version therefore takes it for another job's.
inline constexpr char kShuffleFact[] = "the shuffle's version";

// `definition` with the facts that the coordinator and the run add to it.
JobFingerprint WithFacts(JobFingerprint definition,
                         const google::protobuf::Map<std::string, std::string>& added,
                         int shuffle_version);

// The error for a job whose checkpoint folder `user` has.
absl::Status FolderInUse(std::string_view dir, std::string_view user);

}  // namespace lockstep::engine
