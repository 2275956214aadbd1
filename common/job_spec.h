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

// Whether that is known before any of its trainers has started.
inline bool RecoversInPlace(const v1::JobSpec& spec) {
  return spec.command().empty() || spec.recovery() == "in_place";
}

// The most trainers, up to `at_most`, that a group may be started with; 0 if there is no such size.
int LargestSize(const v1::WorkersSpec& workers, int at_most);

// What workers.max_restarts is when it is not given, unless the job restarts as a group.
inline constexpr int kDefaultMaxRestarts = 5;

}  // namespace lockstep
