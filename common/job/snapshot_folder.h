#pragma once

#include <string>
#include <string_view>

#include "lockstep/v1/job.pb.h"

// This file says which jobs resume each other's snapshots, and where those are stored.
namespace lockstep {

// Returns a name that two jobs share if they run the same script with the same arguments, variables
// and checkpoint folder. So the jobs of a sweep can share a folder.
std::string SnapshotSeries(const v1::JobSpec& spec);

// Returns the folder within the checkpoint folder `dir` that holds the snapshots of `series`.
std::string SeriesFolder(std::string_view dir, std::string_view series);

}  // namespace lockstep
