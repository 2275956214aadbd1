#pragma once

#include <string>

namespace lockstep::coordinator {

// A Holdup says what a job with in-place recovery is waiting for. Each round begins with an empty
// one, and the part that has to wait fills it in.
struct Holdup {
  // Notes that the job has no trainer whose state it can go on from.
  void NoteLackOfState() { cannot_train = lacks_state = true; }

  // `lockstep status` shows this text after "waiting for".
  std::string waiting_for;
  // The job lacks trainers or its state, so it counts as waiting and not as running.
  bool cannot_train = false;
  // A dropped trainer that comes back may then have the last copy of the state.
  bool lacks_state = false;
};

}  // namespace lockstep::coordinator
