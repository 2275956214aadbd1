#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>

#include "lockstep/v1/trainer.pb.h"
#include "worker/collective/group.h"
#include "worker/collective/links.h"
#include "worker/rpc/coordinator_client.h"

namespace lockstep::engine {

// Forms each generation's process group, and aborts it when the generation ends. Only
// EndGenerationsUpTo() may be called from another thread than the training thread.
class GroupManager {
 public:
  // `uses_all_to_all` says that the steps need more than an all-reduce.
  GroupManager(collective::BackendKind backend, bool uses_all_to_all)
      : backend_(std::move(backend)), uses_all_to_all_(uses_all_to_all) {}
  GroupManager(const GroupManager&) = delete;
  GroupManager& operator=(const GroupManager&) = delete;
  ~GroupManager();

  // Replaces the last group with the assignment's, and waits until all members have connected. Up
  // to this call the last group stays open, as a peer may still be finishing its last step.
  // `unreachable` gets the ranks that a check of the links could not connect to.
  absl::Status Form(const v1::Seat& assignment, CoordinatorClient& coordinator,
                    std::vector<int>& unreachable);
  // Returns the group that was last formed.
  collective::Group& group();
  void Abort();

  // Aborts the group if it is of such a generation, whether it has formed yet or not.
  void EndGenerationsUpTo(int64_t generation);
  bool HasEnded(int64_t generation) const;

 private:
  absl::Status AwaitOldGroup(int64_t generation, absl::Duration limit);

  const collective::BackendKind backend_;
  const bool uses_all_to_all_;
  collective::LinkCheck link_check_;
  // When this trainer began to wait for an aborted group to end.
  std::optional<absl::Time> aborting_since_;
  // The last group had a communicator, whose memory the next can have.
  bool left_room_for_nccl_ = false;

  mutable absl::Mutex mutex_;
  // Only the training thread replaces the group, under the mutex, so it reads it without one.
  std::unique_ptr<collective::Group> group_;
  int64_t group_generation_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t ended_generation_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace lockstep::engine
