#pragma once

#include <string>
#include <string_view>

#include "lockstep/v1/job.pb.h"
#include "lockstep/v1/job_service.pb.h"

// These functions tell people what a job was asked to train, and how the jobs of a sweep differ.
namespace lockstep::coordinator {

// Masks what looks like a secret in a command line, or in one of its words.
std::string HideSecrets(std::string_view line);

// Returns a status that has only `command` and `settings`. Any viewer may read those, so they have
// nothing of `env`, and no argument that looks like a secret.
v1::JobStatus DescribeSpec(const v1::JobSpec& spec);

// Fills in each job's `arguments`: its script or model, and then the arguments and settings that
// not all jobs with that script or model have. If there is no such difference, it gives all of the
// command's arguments. Where the line would be too long, the rarest arguments stay.
void CompareArguments(v1::GetStatusResponse& status);

}  // namespace lockstep::coordinator
