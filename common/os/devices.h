#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

namespace lockstep {

// What this process may compute on.
struct Devices {
  // What to put in a child's CUDA_VISIBLE_DEVICES to give it that GPU alone.
  std::vector<std::string> gpus;
  // The cores in the affinity mask.
  std::vector<int> cores;
  // How many of them the cgroup's CPU quota pays for; at least 1.
  int usable_cores = 1;

  // One per GPU, or else one per usable core.
  int DefaultSlots() const { return gpus.empty() ? usable_cores : static_cast<int>(gpus.size()); }
};

// `wanted` is "auto", "cpu" (GPUs are not looked for) or "cuda" (there must be one). GPUs that are
// there but cannot be used are an error even with "auto".
absl::StatusOr<Devices> FindDevices(const std::string& wanted);

// The tightest CPU quota, in cores, on this process's cgroup and its ancestors, in cgroup v1 or v2.
// `root` is the folder that holds proc/ and sys/.
std::optional<double> CpuQuota(const std::filesystem::path& root);

}  // namespace lockstep
