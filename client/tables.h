#pragma once

#include <string>

#include "client/profile.h"
#include "lockstep/v1/job_service.pb.h"

// What `lockstep status` prints for people.
namespace lockstep::client {

std::string FormatCluster(const v1::GetStatusResponse& status);
std::string FormatJob(const v1::JobStatus& job);
std::string FormatProfile(const Profile& profile);

}  // namespace lockstep::client
