#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <CLI/CLI.hpp>
#include <absl/status/statusor.h>

#include "client/cluster/client.h"

// How `lockstep checkpoints` and `lockstep export` find the checkpoints that the user means.
namespace lockstep::client {

struct CheckpointSourceOptions {
  // The name is a folder, a job file, a script, or a job's id or name.
  std::string name;
  // These are the values of --set, which apply to a job file or a script.
  std::vector<std::string> overrides;
};

// `source` must outlive `app`.
void AddCheckpointSourceFlags(CLI::App& app, CheckpointSourceOptions& source);

struct CheckpointSource {
  // This folder holds all of a job's checkpoints.
  std::string folder;
  // If the user means one of them, these are its own folder and its run. A checkpoint whose folder
  // was renamed has no run.
  std::string checkpoint;
  std::optional<int64_t> run;
};

// Resolves the name. The coordinator is asked only if no file or folder has that name.
absl::StatusOr<CheckpointSource> FindCheckpoints(const CheckpointSourceOptions& options,
                                                 const ConnectionOptions& connection);

}  // namespace lockstep::client
