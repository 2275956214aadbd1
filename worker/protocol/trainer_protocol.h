#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/ids.h"
#include "lockstep/v1/trainer.pb.h"
#include "worker/protocol/reporter.h"
#include "worker/protocol/step_requests.h"

namespace lockstep::engine {

// Returns the newest generation whose process group the orders say to abort.
inline int64_t LastEndedGeneration(const v1::TrainerOrders& orders) {
  return orders.seat().generation() - (orders.halt() == v1::HALT_NOW ? 0 : 1);
}

// What a member does with the state that is sent at the start of a generation.
enum class TransferRole : uint8_t {
  kSend,
  // The member has that state already. Only Gloo has it pass the bytes on.
  kStandBy,
  // The member has no state worth keeping, so it needs no room for a second one. After an error its
  // tensors hold garbage.
  kReceiveInPlace,
  // The member keeps its own state until the new one is whole and checked, since it may turn out to
  // be the last holder.
  kReceiveStaged,
};

// The trainer's side of the protocol in trainer.proto, as a state machine. It does no I/O, reads no
// clock and sees no tensor, so the simulation runs the same code as a Replica does.
//
// A trainer has three goals in turn: Start(), then NextStep() for each step, and Finish(). The
// caller passes the newest orders to one of those, carries out the action that it returns, reports
// the outcome through the action's On... method, and calls again until the goal is reached.
//
// It is not thread-safe.
class TrainerProtocol {
 public:
  enum class Action : uint8_t {
    // Call again once the orders have changed.
    kWait,
    // Read the checkpoint that the orders ask for, and call one of the OnRestore... methods.
    kRestore,
    // Form the process group of assignment(), take part in its transfer, and call OnJoined() or
    // OnGroupFailed().
    kJoin,
    // Call OnDigestBegun(), and start hashing the state as it is now.
    kBeginDigest,
    // Wait for those hashes, and call OnDigest().
    kSendDigest,
    // Call OnSaveBegun(), and write a checkpoint of the state under the orders' lease.
    kSave,
    // A checkpoint is due, so wait a moment for orders that satisfy HasUnusedLease().
    kAwaitLease,
    // A checkpoint has answered the program's calls of `save`, so forget them.
    kClearSaveRequest,
    // Reduce the next step with requests(), and call OnReduced(), OnGroupFailed() or OnDrift().
    kRunStep,
    // The goal is reached. For NextStep() it means that the epoch has no more steps.
    kProceed,
  };

  // The tags of the checkpoint that the program has asked for, or nothing if it has not asked.
  using RequestedSave = std::optional<std::set<std::string>>;

  // What the coordinator is told about a generation's start.
  struct JoinReport {
    int64_t transfer_bytes = 0;
    double transfer_seconds = 0;
    std::string warning;
  };

  // `reporter` must outlive the protocol.
  explicit TrainerProtocol(Reporter& reporter);

  // Whether the state in memory is the job's, and not that of a model which was just initialised.
  bool holds_state() const { return holds_state_; }
  // How far that state has come.
  const v1::Position& position() const { return position_; }
  // The newest rank assignment that this trainer has acted on.
  const v1::Seat& assignment() const { return assignment_; }
  // This trainer's part in the assignment's transfer, if it has one.
  std::optional<TransferRole> transfer_role() const;
  // What this trainer asks of all members in the step of the last kRunStep.
  StepRequests requests() const { return requests_; }
  bool HasUnusedLease(const v1::TrainerOrders& orders) const;

  // Proceeds once the orders name the epoch to start in, unless this trainer is to restore the job.
  Action Start(const v1::TrainerOrders& orders);
  // Leads up to the next step, or through the barrier if the state holds the epoch's `last_step`.
  // It also proceeds, without the state, if the job has left this trainer's epoch behind.
  Action NextStep(const v1::TrainerOrders& orders, int64_t last_step, const RequestedSave& save);
  // Proceeds once the state is saved as the job's result. A trainer without the state never does.
  Action Finish(const v1::TrainerOrders& orders);

  // The user's loop runs the code before the steps of `epoch`.
  void BeginEpoch(int64_t epoch);
  // That code has returned, and the calls of NextStep() begin.
  void BeginSteps();
  // The reduced pass has updated the state, and its step has further passes.
  void CommitPass();
  // The state has advanced by the reduced step. `event` is its step event or skipped event.
  void CommitStep(v1::Event event, const v1::TrainerOrders& orders);
  // The loop runs the code after the epoch's steps, which have covered so many samples.
  void EndSteps(int64_t samples);
  // Returns the epoch that follows this trainer's. One without the state skips to the job's.
  int64_t NextEpoch(const v1::TrainerOrders& orders) const;
  // The loop has ended, and the calls of Finish() begin.
  void EndLoop();
  // An exception has left the loop, so the state is not to be trusted.
  void GiveUp();

  // This trainer's node lacks the checkpoint that the order names.
  void OnRestoreLacking(const v1::Restore& order);
  // The storage cannot be reached for now.
  void OnRestoreFailed(std::string_view cause);
  // The checkpoint is found. `held` is its position if it is loaded and leaves nothing to train.
  void OnRestored(const v1::Restored& report, const std::optional<v1::Position>& held);
  // The restored state is in memory, and the steps go on from `position`.
  void OnRestoreLoaded(const v1::Position& position);

  void OnJoined(const JoinReport& report);
  // `cause` is empty if the group failed because the coordinator had ended the generation.
  // `unreachable` are the ranks that the check of the links could not connect to.
  void OnGroupFailed(std::string_view cause, std::vector<int> unreachable = {});
  // Takes the requests of all members. Returns whether the step is to be committed.
  bool OnReduced(StepRequests agreed);
  // The reduction has shown that the members' models differ in `subject`.
  void OnDrift(std::string_view subject);

  void OnDigestBegun();
  // Takes a hash of each piece of the state, under a name for people.
  void OnDigest(const std::map<std::string, uint64_t>& pieces);
  void OnSaveBegun(const v1::CheckpointOrders& orders);

 private:
  // Where NextStep() stands. In the last three stages the trainer is a member of a generation.
  enum class Stage : uint8_t {
    kOutside,  // It has no group, and has yet to say so.
    kHalted,
    kJoining,
    kStepping,
    kAwaitingSave,
    kAtBarrier,
  };

  // Each of these handles one stage. It returns nothing if it has moved on to another.
  std::optional<Action> WhileOutside();
  std::optional<Action> WhileHalted(const v1::TrainerOrders& orders);
  std::optional<Action> WhileStepping(const v1::TrainerOrders& orders, int64_t last_step,
                                      const RequestedSave& save);
  std::optional<Action> WhileAwaitingSave(const v1::TrainerOrders& orders,
                                          const std::set<std::string>& tags);
  std::optional<Action> WhileAtBarrier(const v1::TrainerOrders& orders);

  // Returns what the last reduction and the checkpoint interval call for, until that is done.
  std::optional<Action> AfterStep(const v1::TrainerOrders& orders);
  // Returns what is still needed for the coordinator to have a digest of the present state.
  std::optional<Action> CompleteDigest() const;
  // A trainer that runs no steps hashes or saves its state whenever the orders say so.
  Action WhileIdle(const v1::TrainerOrders& orders) const;
  StepRequests ChooseRequests(const v1::TrainerOrders& orders) const;

  bool IsMember() const { return stage_ >= Stage::kStepping; }
  bool HasCompared() const;
  void DiscardState();
  void Report(v1::Phase phase);

  Reporter& reporter_;
  Stage stage_ = Stage::kOutside;
  std::optional<int64_t> epoch_;
  int64_t epoch_samples_ = 0;
  // The checkpoint that this node was found to lack.
  std::optional<std::string> lacked_;

  bool holds_state_ = false;
  v1::Position position_;
  // The last generation in which the state was the job's.
  int64_t state_generation_ = 0;
  int64_t skipped_in_a_row_ = 0;

  v1::Seat assignment_;
  StepRequests requests_;
  StepRequests agreed_;
  // How the last generation ended for this trainer, as in TrainerStatus.
  std::string group_error_;
  int64_t abandoned_step_ = 0;
  std::vector<int> unreachable_;

  // Where the state was last hashed in this generation.
  std::optional<v1::Position> compared_at_;
  bool digest_due_ = false;
  bool digest_unsent_ = false;
  // A member that has interrupted the step waits for the digest, so no step may come before it.
  bool digest_awaited_ = false;
  // A checkpoint cannot be committed until the members have compared their states once more.
  bool saved_uncompared_ = false;

  LeaseId used_lease_;
  bool save_due_ = false;
  bool may_await_lease_ = false;
  // A checkpoint was due when there was no lease, so it is due again after each step.
  bool save_put_off_ = false;
};

}  // namespace lockstep::engine
