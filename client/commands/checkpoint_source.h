#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "client/commands/commands.h"

namespace lockstep::client {

struct CheckpointSource {
  // A job's checkpoint folder.
  std::string folder;
  // If one checkpoint in it is meant: its own folder, and its run unless it has been renamed.
  std::string checkpoint;
  std::optional<int64_t> run;
};

// What the command line names: a folder, a job file, a script, or a job by its id or name.
absl::StatusOr<CheckpointSource> FindCheckpoints(const Arguments& arguments);

}  // namespace lockstep::client
