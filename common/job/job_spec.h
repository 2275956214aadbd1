#pragma once

#include <optional>
#include <string>
#include <string_view>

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

// Whether a node can have this label; and if not, why.
bool IsLabel(std::string_view name, std::string_view value);
inline constexpr char kLabelRule[] =
    "a label's name and value have 1 to 100 letters, digits and - _ . /";

// What workers.max_restarts is when it is not given, unless the job restarts as a group.
inline constexpr int kDefaultMaxRestarts = 5;
// In seconds.
inline constexpr double kDefaultHangTimeout = 30;

inline constexpr int64_t kMaxTrainers = 65536;

}  // namespace lockstep
