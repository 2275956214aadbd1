#pragma once

#include <optional>
#include <string>

#include "lockstep/v1/job.pb.h"

namespace lockstep {

// What is wrong with a job.
struct SpecFault {
  // The key at fault, such as "optimizer.lr", by which a job file's line can be found.
  std::string key;
  // Names the key, the cause and the fix.
  std::string message;
};

// Fills in the defaults that job.proto documents, and returns the first fault if there is one.
// Completing a spec twice changes nothing.
std::optional<SpecFault> CompleteJobSpec(v1::JobSpec& spec);

}  // namespace lockstep
