#pragma once

#include <map>
#include <string>
#include <string_view>

// This file defines a job's fingerprint, and how two of them are compared.
namespace lockstep {

// A fingerprint holds the named settings that all trainers and checkpoints of a job must share,
// such as the seed and the batch sizes. It is called `facts` on the wire.
using JobFingerprint = std::map<std::string, std::string>;

// Returns "seed is 1, not 0; ..." for the first few names whose values differ, or "" if none does.
std::string DescribeDifferences(const JobFingerprint& actual, const JobFingerprint& expected);

// A reproducible job pins the settings of its kernels under names with this prefix.
inline constexpr std::string_view kKernelEntryPrefix = "kernels.";

// A script describes the samples of its data set under names with this prefix.
inline constexpr std::string_view kDataEntryPrefix = "data: ";

// Returns whether `name` has one of these prefixes and `recorded` lacks it, as it does if it comes
// from an older release. Such an entry is left out of a comparison.
inline bool IsUnrecorded(const std::string& name, const JobFingerprint& recorded) {
  return (name.starts_with(kKernelEntryPrefix) || name.starts_with(kDataEntryPrefix)) &&
         !recorded.contains(name);
}

}  // namespace lockstep
