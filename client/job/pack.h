#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/net/credentials.h"
#include "lockstep/v1/job.pb.h"

// Collects the files that `lockstep submit` ships with a job.
namespace lockstep::client {

struct PackedCode {
  v1::Code code;
  std::vector<std::string> warnings;
};

// Reads the job's code.dir, without the files that docs/jobs.md says are left out. `own` are the
// credentials with which the job is submitted; no file that contains them is shipped.
absl::StatusOr<PackedCode> PackCode(const v1::JobSpec& spec, const Credentials& own);

}  // namespace lockstep::client
