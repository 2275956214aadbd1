#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "lockstep/v1/job.pb.h"

namespace lockstep::client {

// Reads a job file, applies `overrides` ("a.b=value") in order, makes its paths absolute and
// completes it. An error is one line that begins with the file and line, or the override, at fault.
absl::StatusOr<v1::JobSpec> LoadJobFile(const std::filesystem::path& path,
                                        const std::vector<std::string>& overrides);

}  // namespace lockstep::client
