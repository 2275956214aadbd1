#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "lockstep/v1/job.pb.h"

// Turns a job file, or a script with torchrun's flags, into a complete v1::JobSpec.
namespace lockstep::client {

// A file is a job file or a Python script. The flags -m, --no-python and --run-path select the
// other kinds, of which a later one takes precedence.
enum class JobKind : uint8_t { kFile, kModule, kProgram, kScript };

// These are the flags by which torchrun's nodes find each other. An empty one was not given.
struct NodeFlags {
  // This is N or MIN:MAX.
  std::string nnodes;
  int node_rank = 0;
  std::string master_addr;
  std::optional<int> master_port;
  std::string local_addr;
  std::string rdzv_backend;
  std::string rdzv_endpoint;
  std::string rdzv_id;
  std::string rdzv_conf;
  bool standalone = false;
};

// A NodeRange is the value of --nnodes.
struct NodeRange {
  static absl::StatusOr<NodeRange> Parse(const std::string& nnodes);

  int least = 1;
  int most = 1;
};

// What the command line says of a job. The flags are declared in job_flags.cc.
struct JobOptions {
  // The target names the file, module or program.
  std::string target;
  JobKind kind = JobKind::kFile;
  // This is as torchrun takes it: a number or a word.
  std::string nproc_per_node;
  NodeFlags nodes;
  // Each override has the form "a.b=value".
  std::vector<std::string> overrides;
};

// A job runs on this machine alone, on this machine as one node of a launch, or on a cluster.
enum class Destination : uint8_t { kHere, kLaunch, kCluster };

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
