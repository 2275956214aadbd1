#pragma once

#include <cstdint>

#include "lockstep/v1/job.pb.h"
#include "lockstep/v1/worker_service.pb.h"

// These functions give the parts of an assignment that follow from a job's spec alone. The
// coordinator uses them, and so does a worker that has a spec of its own.
namespace lockstep {

// Returns the command, the folder, the environment and the settings of the job's trainers.
v1::Assignment AssignmentFromSpec(const v1::JobSpec& spec);

// Adds what the spec says about a process of a group with restart recovery, which has been started
// `restarts` times before.
void AddGroupSettings(const v1::JobSpec& spec, int64_t restarts, v1::Assignment& assignment);

}  // namespace lockstep
