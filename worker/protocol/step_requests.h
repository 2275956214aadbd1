#pragma once

namespace lockstep::engine {

// What one member can ask of all members. The requests travel in a step's reduction, which combines
// them with "or", so every member that completes the step acts on the same ones.
struct StepRequests {
  // All members halt after the step.
  bool halt = false;
  // All members compare their whole states after the step.
  bool compare = false;
  // The member has computed nothing. All members compare their states, and begin the step anew.
  bool interrupt = false;
};

}  // namespace lockstep::engine
