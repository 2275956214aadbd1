#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "client/commands/commands.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep::client {

// Reads a job file, applies `overrides` ("a.b=value") in order, makes its paths absolute and
// completes it. An error is one line that begins with the file and line, or the override, at fault.
absl::StatusOr<v1::JobSpec> LoadJobFile(const std::filesystem::path& path,
                                        const std::vector<std::string>& overrides);

// Whether a word on the command line names something that Python runs instead of a job file.
bool IsScript(const std::filesystem::path& word);

enum class Destination : uint8_t { kHere, kCluster };

// The job that the command line names. A script is one as if a job file in the current folder had
// it as its command. It has `code` exactly if that is to be shipped.
absl::StatusOr<v1::JobSpec> LoadJob(const Arguments& arguments, Destination destination);

}  // namespace lockstep::client
