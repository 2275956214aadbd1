#pragma once

#include <absl/status/status.h>

#include "lockstep/v1/job.pb.h"

// This file keeps the runs of a sweep from resuming each other's snapshots. They may differ only in
// their shell's variables, which SnapshotSeries() does not see. Jobs without snapshots are ignored.
namespace lockstep::client {

// Copies this process's index in a batch system's job array, if it has one, into the job's `env`.
void AddArrayIndex(v1::JobSpec& spec);

// Locks the job's series until this process ends. Fails if another run has locked it.
absl::Status ClaimSeries(const v1::JobSpec& spec);

}  // namespace lockstep::client
