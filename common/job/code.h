#pragma once

#include <cstddef>

#include <absl/status/status.h>

#include "lockstep/v1/job.pb.h"

// A job's code is the folder that the client ships to the workers. These are its limits.
namespace lockstep {

// Within these limits, a job's code fits into one gRPC message.
inline constexpr size_t kMaxCodeBytes = 50 << 20;
inline constexpr int kMaxCodeEntries = 20'000;

// Returns how much `entry` counts towards kMaxCodeBytes.
inline size_t SizeOf(const v1::CodeEntry& entry) {
  return entry.path().size() + entry.contents().size() + entry.target().size();
}

// Checks that `code` is within the limits, and that writing it out cannot touch anything outside
// its folder.
absl::Status CheckCode(const v1::Code& code);

}  // namespace lockstep
