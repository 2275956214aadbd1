#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "common/job/fingerprint.h"
#include "worker/collective/group.h"
#include "worker/protocol/trainer_protocol.h"
#include "worker/replica/checkpoint_writer.h"
#include "worker/replica/group_manager.h"
#include "worker/replica/restore.h"
#include "worker/rpc/coordinator_client.h"
#include "worker/state/state.h"

namespace lockstep::engine {

// Makes a program's own settings hold over those that a checkpoint has just brought. It returns the
// name, the old value and the new value of each change that the fingerprint does not show.
using ApplyChanges = std::function<std::vector<std::array<std::string, 3>>(const Resumption&)>;

// One trainer's copy of a job's state, which it keeps equal to its peers' while they come and go.
// It joins each generation, sends or receives the state, compares it, and restores and writes
// checkpoints. It knows nothing of data or losses: a *driver*, such as Loop, computes the steps.
//
//   epoch = replica.Start(plan).epoch;
//   for (; epoch && *epoch <= last_epoch; epoch = replica.NextEpoch()) {
//     replica.BeginEpoch(*epoch);
//     ...                                    // The code before the steps runs.
//     replica.LoadRestoredState();
//     replica.BeginSteps();
//     while (requests = replica.BeginStep(last_step)) {
//       agreed = ...                         // The gradients are reduced over replica.group().
//       if (!replica.EndReduction(agreed)) continue;
//       ...                                  // The optimizer changes the state.
//       replica.CommitStep(event);
//     }
//     replica.EndSteps(samples);
//   }
//   replica.Finish();
//
// The state is only read or replaced within these calls, so the driver must have it whole then.
// TrainerProtocol makes every decision, and this class does the I/O. It belongs to the training
// thread.
class Replica {
 public:
  struct Options {
    // A checkpoint is restored only if its fingerprint is this one.
    JobFingerprint fingerprint;
    collective::BackendKind backend;
    // The steps need more collectives than an all-reduce.
    bool uses_all_to_all = false;
    // This is called when the replica has joined a generation, and holds its state.
    std::function<void(const collective::Group&)> on_joined = [](const collective::Group&) {};
    // This is called when a checkpoint has replaced the state.
    std::function<void()> on_loaded = [] {};
    // If the job allows changes, this is called next. See ApplyChanges.
    ApplyChanges apply_changes;
  };

  struct StartingPoint {
    // It is absent if the restored checkpoint leaves nothing to train.
    std::optional<int64_t> epoch;
    int shuffle_version = 0;
    v1::Origin origin;
  };

  // `state` must outlive the replica.
  Replica(State& state, std::unique_ptr<CoordinatorClient> coordinator, Options options);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  ~Replica();

  CoordinatorClient& coordinator() { return *coordinator_; }
  // Whether the state in memory is the job's. A joiner's is not before its first BeginStep().
  bool holds_state() const { return protocol_.holds_state(); }
  const v1::Position& position() const { return protocol_.position(); }
  // Whether this is the one trainer that acts for the job, as in writing its results.
  bool IsLeader() const;

  // Waits to learn where the job stands. If no trainer holds the state, this one may be told to
  // restore it from the newest checkpoint.
  StartingPoint Start(const JobPlan& plan);

  void BeginEpoch(int64_t epoch) { protocol_.BeginEpoch(epoch); }
  // Loads the checkpoint that Start() has found, if any. That comes after the code before the
  // epoch's steps, since the checkpoint has that code's effects already.
  void LoadRestoredState();
  void BeginSteps() { protocol_.BeginSteps(); }

  // Waits until step position().step() + 1 can be reduced over group(), and returns the requests
  // that must travel with it. Returns nothing once all members hold `last_step`, the epoch's last,
  // or if the job has left this epoch behind. `last_step` is asked again when the state is
  // replaced.
  std::optional<StepRequests> BeginStep(absl::FunctionRef<int64_t()> last_step);
  collective::Group& group() { return groups_.group(); }
  // Takes the requests of all members, or the reduction's error, which is DataLoss if their models
  // differ. Returns whether the step is to be committed. If not, the state must be as it was.
  bool EndReduction(const absl::StatusOr<StepRequests>& agreed);
  // Says that the state has advanced by a pass that is not its step's last. The driver then begins
  // the same step again, and has to keep in the state which pass comes next.
  void CommitPass() { protocol_.CommitPass(); }
  // Says that the state has advanced by the step. `event` is its step event or skipped event.
  void CommitStep(v1::Event event);

  // Says that the epoch's steps are over for this trainer, and have covered so many samples.
  void EndSteps(int64_t samples) { protocol_.EndSteps(samples); }
  int64_t NextEpoch() const { return protocol_.NextEpoch(*coordinator_->orders()); }

  // Waits until the state is saved as the job's result. A trainer that does not hold the state
  // waits until it is dismissed.
  void Finish();
  // Says that an exception has left the driver's loop, so the state may be half updated.
  void GiveUp() { protocol_.GiveUp(); }

 private:
  using Action = TrainerProtocol::Action;

  // Carries out the actions that `decide` gives, and returns the first that is for the driver.
  Action RunProtocol(absl::FunctionRef<Action(const v1::TrainerOrders&)> decide);
  StartingPoint Adopt(Restoration found, const v1::Restore& order, const JobPlan& plan);
  void LoadInitialWeights(const v1::Restore& order);
  void LoadCheckpoint();
  void ChangeSettings(int64_t step);
  void Join();
  absl::StatusOr<TrainerProtocol::JoinReport> FormGroupAndTransfer(std::vector<int>& unreachable);
  void LeaveGroup(const absl::Status& cause, std::vector<int> unreachable = {});
  void BeginDigest();
  void SendDigest();
  void Save(const v1::CheckpointOrders& orders);
  std::string LogPrefix() const;

  State& state_;
  const Options options_;
  std::unique_ptr<CoordinatorClient> coordinator_;
  TrainerProtocol protocol_;
  CheckpointWriter checkpoint_writer_;
  GroupManager groups_;

  // The trainer that restores the job keeps these until LoadRestoredState().
  Restoration restoration_;
  std::optional<v1::Position> restored_at_;

  std::optional<StateDigest> unsent_digest_;
  bool finished_ = false;
};

}  // namespace lockstep::engine
