#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/net/credentials.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep::client {

struct PackedCode {
  v1::Code code;
  std::vector<std::string> warnings;
};

// Reads the job's code.dir, less what docs/jobs.md says is left out. `own` are the credentials with
// which the job is submitted.
absl::StatusOr<PackedCode> PackCode(const v1::JobSpec& spec, const Credentials& own);

}  // namespace lockstep::client
