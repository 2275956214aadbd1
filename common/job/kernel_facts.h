#pragma once

#include <string>
#include <string_view>

#include "common/base/text.h"

namespace lockstep {

// A reproducible job's definition pins the settings of its kernels under names that begin so.
inline constexpr std::string_view kKernelFactPrefix = "kernels.";

// What a script's definition says about the samples of its data set has names that begin so.
inline constexpr std::string_view kDataFactPrefix = "data: ";

// Whether `name` is either kind of fact, and `facts` come from a release that did not record it.
inline bool IsUnrecorded(const std::string& name, const JobFingerprint& facts) {
  return (name.starts_with(kKernelFactPrefix) || name.starts_with(kDataFactPrefix)) &&
         !facts.contains(name);
}

}  // namespace lockstep
