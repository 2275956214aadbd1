#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/stateful.h"
#include "worker/data/source.h"

namespace lockstep::engine {

// Only a job over a stream has this part.
inline constexpr char kLanesPart[] = "lanes";

// How far a job has come in its stream. As a part of the state it goes to joiners and into
// checkpoints, so that a lane can be taken over by any trainer.
struct Lanes final : Stateful {
  explicit Lanes(int64_t count) : cursors(count) {}

  bool HaveEnded() const;
  // Returns the lanes as they stand within `later_epoch`: at their start, unless it is `epoch`.
  Lanes In(int64_t later_epoch) const;

  StateDict state_dict() const override;
  // An empty `state` puts every lane back at its start.
  void load_state_dict(const StateDict& state) override;

  // These are the last committed step and its epoch, and the samples of that epoch so far.
  int64_t step = 0;
  int64_t epoch = 0;
  int64_t samples = 0;
  std::vector<LaneCursor> cursors;
  // This is where the job that committed the step was to end, as in JobPlan.
  int64_t total_steps = 0;
  int64_t last_epoch = 0;
};

}  // namespace lockstep::engine
