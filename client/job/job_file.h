#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "lockstep/v1/job.pb.h"

// Turns a job file, or a script with torchrun's flags, into a complete v1::JobSpec.
namespace lockstep::client {

// The flags -m and --no-python select the last two kinds. A file is a job file or a Python script.
enum class JobKind : uint8_t { kFile, kModule, kProgram };

// What the command line says of a job. The flags are declared in job_flags.cc.
struct JobOptions {
  // The target names the file, module or program.
  std::string target;
  JobKind kind = JobKind::kFile;
  // These two are as torchrun takes them: a number or a word, and N or MIN:MAX.
  std::string nproc_per_node;
  std::string nnodes;
  // Each override has the form "a.b=value".
  std::vector<std::string> overrides;
};

enum class Destination : uint8_t { kHere, kCluster };

// Returns the job that the command line names, with `arguments` appended to its command. A script
// is treated like a job file in the current folder that has the script as its command. The result
// has `code` exactly if code is to be shipped.
absl::StatusOr<v1::JobSpec> LoadJob(const JobOptions& options,
                                    const std::vector<std::string>& arguments,
                                    Destination destination);

// Reads a job file, applies `overrides` in order, makes its paths absolute and fills in defaults.
// An error is one line that begins with the file and line, or the override, at fault.
absl::StatusOr<v1::JobSpec> LoadJobFile(const std::filesystem::path& path,
                                        const std::vector<std::string>& overrides);

// Returns whether `word` names something that Python runs, as opposed to a job file.
bool IsScript(const std::filesystem::path& word);

}  // namespace lockstep::client
