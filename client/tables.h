#pragma once

#include <string>

#include "lockstep/v1/job_service.pb.h"

// What `lockstep status` prints for people.
namespace lockstep::client {

std::string FormatCluster(const v1::GetStatusResponse& status);
std::string FormatJob(const v1::JobStatus& job);

}  // namespace lockstep::client
