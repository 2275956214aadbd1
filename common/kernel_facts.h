#pragma once

#include <string>
#include <string_view>

#include "common/text.h"

namespace lockstep {

// A reproducible job's definition pins the settings of its kernels under names that begin so.
inline constexpr std::string_view kKernelFactPrefix = "kernels.";

// Whether `name` is such a setting, and `facts` come from a release that did not record it.
inline bool IsUnrecorded(const std::string& name, const Facts& facts) {
  return name.starts_with(kKernelFactPrefix) && !facts.contains(name);
}

}  // namespace lockstep
