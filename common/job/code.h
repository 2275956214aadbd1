#pragma once

#include <cstddef>

#include <absl/status/status.h>

#include "lockstep/v1/job.pb.h"

namespace lockstep {

// Within these, a job's code fits into one message.
inline constexpr size_t kMaxCodeBytes = 50 << 20;
inline constexpr int kMaxCodeEntries = 20'000;

// What counts towards kMaxCodeBytes.
inline size_t SizeOf(const v1::CodeEntry& entry) {
  return entry.path().size() + entry.contents().size() + entry.target().size();
}

// Whether `code` is within the limits, and writing it out cannot touch anything outside its folder.
absl::Status CheckCode(const v1::Code& code);

}  // namespace lockstep
