#pragma once

#include <string>
#include <vector>

#include "client/output/profile.h"
#include "lockstep/v1/job_service.pb.h"

// The tables that the commands print for people.
namespace lockstep::client {

// In columns, the first row first. CoordinatorClient characters are written as escapes.
using Table = std::vector<std::vector<std::string>>;
std::string Align(Table table);
// The same escapes, but lines stay lines.
std::string PrintableLines(std::string_view text, std::string_view indent = "");

std::string FormatJobs(const v1::GetStatusResponse& status);
std::string FormatNodes(const v1::GetStatusResponse& status);
std::string FormatJob(const v1::JobStatus& job);
std::string FormatProfile(const Profile& profile);

}  // namespace lockstep::client
