#pragma once

// Lockstep logs with Abseil, and is silent unless LOCKSTEP_VERBOSE asks for a level:
//
//   VLOG(1)  marks what happens once in a while, such as a new generation or a checkpoint.
//   VLOG(2)  marks each message between the programs. gRPC adds its own lines at this level.
//
// A line begins with whatever it knows of "job J generation G rank R: ".
namespace lockstep {

inline constexpr char kVerboseVariable[] = "LOCKSTEP_VERBOSE";

// Applies LOCKSTEP_VERBOSE. Each program calls it at its start, and so does each training loop.
void SetLogLevelFromEnvironment();

}  // namespace lockstep
