#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

// This file finds the GPUs and CPU cores that this process may use.
namespace lockstep {

struct Devices {
  // Each entry is the value of CUDA_VISIBLE_DEVICES that gives a child process that GPU alone.
  std::vector<std::string> gpus;
  // These are the cores in the affinity mask.
  std::vector<int> cores;
  // The cgroup's CPU quota pays for this many of the cores, and at least for one.
  int usable_cores = 1;

  // Returns one slot per GPU, or else one per usable core.
  int DefaultSlots() const { return gpus.empty() ? usable_cores : static_cast<int>(gpus.size()); }
};

// Finds the devices. `wanted` is "auto", "cpu" (GPUs are not looked for) or "cuda" (there must be a
// GPU). GPUs that are present but cannot be used are an error even with "auto".
absl::StatusOr<Devices> FindDevices(const std::string& wanted);

// Returns the tightest CPU quota, in cores, on this process's cgroup and its ancestors, in cgroup
// v1 or v2. `root` is the folder that holds proc/ and sys/.
std::optional<double> CpuQuota(const std::filesystem::path& root);

}  // namespace lockstep
