#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>

#include "worker/collective/group.h"
#include "worker/collective/links.h"
#include "worker/replica/checkpoint_writer.h"
#include "worker/rpc/coordinator_client.h"
#include "worker/state/state.h"
#include "worker/step/step_totals.h"

namespace lockstep::engine {

// A trainer's side of the conversation in trainer.proto: its seat, its process group, and which
// state it holds. Belongs to the training thread.
class Member {
 public:
  // `state` must outlive the member.
  Member(std::unique_ptr<CoordinatorClient> control, State& state, collective::BackendKind backend,
         bool reproducible, const JobFingerprint& definition);
  ~Member();

  CoordinatorClient& control() { return *control_; }
  bool holds_state() const { return holds_state_; }
  // Of the state that it holds.
  const v1::Position& position() const { return position_; }
  // Null without a seat.
  collective::Group* group() { return seated_ ? group_.get() : nullptr; }

  // The state in memory is now the job's, as restored at `position`.
  void Hold(const v1::Position& position);
  // The state in memory is no longer to be trusted.
  void Discard();
  // The loop has come to `epoch`, and runs the user's code before its steps.
  void EnterEpoch(int64_t epoch);

  // That code is done.
  void EnterSteps();

  // Waits for a seat, forms the group and catches up with it. Returns false instead if the job has
  // passed this trainer's epoch, so that its loop must move on first.
  bool TakeSeat();
  // Completes nothing more in this generation. `cause` is the group's failure, if that is why.
  void LeaveSeat(const absl::Status& cause = absl::OkStatus());
  // What this trainer asks of all members in the next step.
  Requests NextRequests() const;

  // Sends the coordinator a digest of the whole state, unless it has one or there are no peers.
  void Compare();
  // The same in two halves. Once a step lies between them, the host need not wait for a GPU.
  void StartComparing();
  void FinishComparing();
  bool has_compared() const;
  // A step has shown that the members differ in `subject`, so the state is worth nothing.
  void ReportDrift(std::string_view subject);

  // The state has advanced by the step in `event`, which is a step or a skipped event.
  void Commit(v1::Event event);
  void SaveIfDue();
  // Waits for the checkpoint that the program has asked for. Leaves the seat if a regroup comes
  // first.
  void AwaitRequestedSave();

  // Waits for all members to hold the epoch's last step. Returns false, having left the seat, if a
  // regroup comes first.
  bool PassBarrier();
  // The epoch's steps are over for this trainer, having covered `samples`.
  void LeaveSteps(int64_t samples);

  // Waits until the state is saved as the job's result. `close` says that user code has run since
  // the position was last set.
  void Finish(bool close);

 private:
  void OnOrders(const v1::TrainerOrders& orders);
  void Report(v1::Phase phase, bool awaits_save = false);
  // Like CoordinatorClient::Await, but saves the state meanwhile if told to.
  CoordinatorClient::Orders AwaitSaving(absl::FunctionRef<bool(const v1::TrainerOrders&)> wanted);
  absl::Status Join(const v1::Seat& seat);
  absl::Status AwaitOldGroup(absl::Duration limit);
  absl::Status FormGroup(const v1::Seat& seat);

  std::unique_ptr<CoordinatorClient> control_;
  State& state_;
  const collective::BackendKind backend_;
  const bool reproducible_;
  CheckpointWriter checkpoint_writer_;

  bool holds_state_ = false;
  v1::Position position_;
  int64_t state_generation_ = 0;
  std::optional<int64_t> epoch_;
  int64_t epoch_samples_ = 0;
  // The newest generation that this trainer has acted on.
  int64_t generation_ = 0;
  bool seated_ = false;
  bool finished_ = false;
  std::string group_error_;
  // Where the state was last compared in this generation; and whether a checkpoint awaits the next.
  std::optional<v1::Position> compared_at_;
  bool saved_since_ = false;
  std::optional<StateDigest> unsent_digest_;
  int64_t abandoned_step_ = 0;
  // Since when it has been waiting for an aborted group to end.
  std::optional<absl::Time> aborting_since_;
  // The last group had a communicator, whose memory the next can have.
  bool left_room_for_nccl_ = false;
  collective::LinkCheck link_check_;
  std::vector<int> unreachable_;

  // Lets the control's thread abort the group. Only the training thread replaces it.
  absl::Mutex mutex_;
  std::unique_ptr<collective::Group> group_;
  int64_t group_generation_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t ended_generation_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace lockstep::engine
