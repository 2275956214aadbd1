#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "lockstep/v1/job.pb.h"

// This file validates a v1::JobSpec and fills in its defaults. The client and the coordinator apply
// the same rules.
namespace lockstep {

// A SpecFault says what is wrong with a job.
struct SpecFault {
  // This is the key at fault, such as "optimizer.lr". The client finds the job file's line by it.
  std::string key;
  // The message names the key, the cause and the fix.
  std::string message;
};

// Fills in the defaults that job.proto documents, and returns the first fault if there is one.
// Completing a spec twice changes nothing.
std::optional<SpecFault> CompleteJobSpec(v1::JobSpec& spec);

// Returns whether the spec alone shows that the job recovers in place. A command without a
// `recovery` key may still turn out to do so once its trainers have started.
inline bool RecoversInPlace(const v1::JobSpec& spec) {
  return spec.command().empty() || spec.recovery() == "in_place";
}

// Returns the most trainers, up to `at_most`, that a group may be started with, or 0 if `workers`
// allows no such size.
int LargestSize(const v1::WorkersSpec& workers, int at_most);

// Returns whether a node can have this label. kLabelRule explains a refusal to the user.
bool IsLabel(std::string_view name, std::string_view value);
inline constexpr char kLabelRule[] =
    "a label's name and value have 1 to 100 letters, digits and - _ . /";

// This is the default of workers.max_restarts, except with restart recovery.
inline constexpr int kDefaultMaxRestarts = 5;
// This is the default of workers.hang_timeout, in seconds.
inline constexpr double kDefaultHangTimeout = 30;

inline constexpr int64_t kMaxTrainers = 65536;

}  // namespace lockstep
