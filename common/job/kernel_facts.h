#pragma once

#include <string>
#include <string_view>

#include "common/base/text.h"

// These prefixes mark the entries of a job's fingerprint that older releases did not record.
namespace lockstep {

// A reproducible job pins the settings of its kernels under names with this prefix.
inline constexpr std::string_view kKernelFactPrefix = "kernels.";

// A script describes the samples of its data set under names with this prefix.
inline constexpr std::string_view kDataFactPrefix = "data: ";

// Returns whether `name` has one of these prefixes and `recorded` lacks it, as it does if it comes
// from an older release. Such an entry is left out of a comparison.
inline bool IsUnrecorded(const std::string& name, const JobFingerprint& recorded) {
  return (name.starts_with(kKernelFactPrefix) || name.starts_with(kDataFactPrefix)) &&
         !recorded.contains(name);
}

}  // namespace lockstep
