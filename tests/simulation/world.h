#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <string>

#include "lockstep/v1/trainer.pb.h"

// What the model trainers of one simulation share: chance, the collectives and the disk.
namespace lockstep::simulation {

inline constexpr int64_t kStepsPerEpoch = 6;
inline constexpr int64_t kEpochs = 4;
inline constexpr int64_t kTotalSteps = kStepsPerEpoch * kEpochs;
inline constexpr int64_t kEvaluationBatches = 5;

// Stands for a trainer's tensors.
struct ModelState {
  bool operator==(const ModelState&) const = default;
  void Absorb(uint64_t value) { bits = (bits ^ value) * 0x9e3779b97f4a7c15 + 1; }

  // Two generations give one step different bits, as rounding does.
  uint64_t bits = 0;
  // How often a step's body and the code after an epoch have run on it.
  int64_t bodies = 0;
  int64_t epoch_ends = 0;
};

// One generation's process group.
struct ModelGroup {
  struct Round {
    std::map<int, ModelState> arrived;
    bool halt = false;
    bool compare = false;
  };

  // By step; -1 is the forming of the group, with the transfer.
  std::map<int64_t, Round> rounds;
  std::optional<int> exchange_version;
  // A member has died or aborted. The others may or may not notice.
  bool broken = false;
};

struct ModelCheckpoint {
  v1::CheckpointRef reference;
  ModelState state;
  bool marked = false;
  int64_t order = 0;
};

struct World {
  explicit World(uint64_t seed) : random(seed) {}

  // The standard's distributions differ between libraries, which would keep a seed from replaying.
  int Below(int limit) { return static_cast<int>(random() % limit); }
  bool OneIn(int count) { return Below(count) == 0; }

  // Keeps the first violation.
  void Require(bool holds, const char* what) {
    if (!holds && !violation) violation = what;
  }

  std::mt19937_64 random;
  bool faulty = true;
  std::map<int64_t, ModelGroup> groups;
  // By lease.
  std::map<std::string, ModelCheckpoint> disk;
  int64_t writes = 0;
  bool leader_ended_script = false;
  std::optional<std::string> violation;
};

}  // namespace lockstep::simulation
