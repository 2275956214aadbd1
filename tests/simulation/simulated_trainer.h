#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "common/base/ids.h"
#include "tests/simulation/world.h"
#include "worker/protocol/evaluation_protocol.h"
#include "worker/protocol/folder_protocol.h"
#include "worker/protocol/outbox.h"
#include "worker/protocol/trainer_protocol.h"

namespace lockstep::simulation {

// Runs the real classes of worker/protocol, which make all of a trainer's decisions. It stands in
// for the user's script, and for the I/O of Replica and CheckpointWriter. It does that in small
// moves that never block, so that anything can happen between two of them, and it checks invariants
// 1 to 3 as it goes.
class SimulatedTrainer final : private engine::CheckpointFolder {
 public:
  SimulatedTrainer(World& world, TrainerId id, int exchange_version);

  // Lets the training thread and the checkpoint writer each make a move, if they can.
  void Move();
  void Receive(const v1::TrainerOrders& orders);
  // Returns the message that would begin a new stream, since any message may be lost.
  v1::AttachTrainerRequest Compose();
  // Breaks the trainer's process group, as its death does.
  void CloseGroup();
  // The training thread will stop for good in its next step's body.
  void Hang() { hangs_ = true; }
  // The training thread will stop for good in its next collective, as in a call to a failed GPU.
  void Stick() { sticks_ = true; }

  bool exited() const { return orders_.dismissed() || next_ == nullptr; }
  bool has_new_status() const { return outbox_.has_new_status(); }

 private:
  using Action = engine::TrainerProtocol::Action;
  using Place = void (SimulatedTrainer::*)();

  // These are the places at which the training thread can stand. Each makes its next move.
  void Starting();
  void BeforeSteps();
  void BetweenSteps();
  void Joining();
  void Reducing();
  void InBody();
  void Evaluating();
  void Finishing();

  void GoTo(Place place, v1::Activity activity);
  void Restore();
  void BeginEpoch(int64_t epoch);
  void EndSteps();
  void Perform(Action action);
  void BeginJoin();
  void BeginReduction();
  // Returns the collective that this trainer is in, once all members have entered it.
  const FakeGroup::Collective* AwaitCollective();
  void SendDigest();
  void CallSave(const std::string& tag);
  void Commit(v1::Event event);
  void MoveCheckpointWriter();
  FakeGroup& group() { return world_.groups[protocol_.assignment().generation()]; }

  absl::Status Mark(const std::string& name) override;
  void Sweep(const std::string& /*marked*/) override {}
  bool Prune(const LeaseId& lease) override;

  World& world_;
  const TrainerId id_;
  const int exchange_version_;
  v1::TrainerOrders orders_;
  v1::Pulse heartbeat_;
  engine::Outbox outbox_;
  engine::TrainerProtocol protocol_{outbox_};
  engine::FolderProtocol folder_protocol_{outbox_};
  std::optional<engine::EvaluationProtocol> evaluation_;

  Place next_ = &SimulatedTrainer::Starting;
  int64_t epoch_ = 0;
  bool stopped_ = false;
  bool hangs_ = false;
  bool sticks_ = false;

  FakeState state_;
  std::set<std::string> requested_tags_;
  std::optional<std::pair<v1::Position, FakeState>> restored_;
  int64_t joined_generation_ = 0;
  int64_t collective_ = 0;
  std::optional<uint64_t> unsent_digest_;
  std::optional<FakeCheckpoint> writing_;
};

}  // namespace lockstep::simulation
