#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/v1/trainer_service.pb.h"
#include "tests/simulation/world.h"

namespace lockstep::simulation {

// Follows the protocol as worker/engine's Loop, Member and CheckpointWriter do, but in small moves
// that never block, so that anything can happen between two of them. It checks invariants 1 to 3 as
// it goes.
class ModelTrainer {
 public:
  ModelTrainer(World& world, std::string id, int exchange_version);

  // The training thread and the saver each make a move, if they can.
  void Move();
  void Hear(const v1::TrainerOrders& orders) { orders_ = orders; }
  // Its whole status and all unrecorded steps, as at the start of a stream.
  v1::AttachTrainerRequest Compose();
  void Die();
  // Its training thread stops for good in its next step's body.
  void Hang() { hangs_ = true; }
  // It stops for good in its next collective, as in a call to a failed GPU, and obeys no halt.
  void Stick() { sticks_ = true; }

  bool exited() const { return orders_.dismissed() || place_ == Place::kExited; }
  // Whether its status has changed since the last Compose().
  bool has_news() const { return composed_ != status_.sequence(); }

 private:
  enum class Place : uint8_t {
    kStarting,
    kBeforeSteps,
    kHalted,
    kJoining,
    kBoundary,
    kReducing,
    kBody,
    kBarrier,
    kEvaluating,
    kEnd,
    kExited,
  };

  void Start();
  void Restore();
  void BeforeSteps();
  void TakeSeat();
  void Join();
  void Boundary();
  void Reduce();
  void Body();
  void Barrier();
  void Evaluate();
  void End();

  void Go(Place place, v1::Phase phase, v1::Activity activity);
  void Touch() { status_.set_sequence(status_.sequence() + 1); }
  void EnterEpoch(int64_t epoch);
  void LeaveSteps();
  void LeaveSeat(bool abort);
  // Whether this trainer's part in a round of its group is complete. It may leave its seat instead.
  bool Completed(int64_t round);
  bool HasCompared() const;
  void Compare();
  void SaveIfTold(bool due);
  void MoveSaver();

  World& world_;
  const std::string id_;
  const int exchange_version_;
  v1::TrainerOrders orders_;
  v1::TrainerStatus status_;
  v1::Pulse pulse_;
  int64_t composed_ = 0;
  std::vector<v1::Event> steps_;

  Place place_ = Place::kStarting;
  ModelState state_;
  std::optional<v1::Holding> holding_;
  std::optional<std::pair<v1::Position, ModelState>> restored_;
  v1::Seat seat_;
  bool seated_ = false;
  bool halt_agreed_ = false;
  bool compare_agreed_ = false;
  std::optional<v1::Position> compared_at_;
  bool saved_since_ = false;
  bool hangs_ = false;
  bool sticks_ = false;
  std::vector<int64_t> share_;

  std::string used_lease_;
  std::optional<ModelCheckpoint> writing_;
};

}  // namespace lockstep::simulation
