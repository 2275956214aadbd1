#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

// This file finds the cores near a GPU, by the rules of torchrun's --numa-binding.
namespace lockstep::daemon {

struct NumaMachine {
  // These are the PCI addresses of all visible GPUs.
  std::vector<std::string> gpus;
  // This process may use these cores, which like everywhere else are hardware threads.
  std::vector<int> cores;
  std::filesystem::path sys = "/sys";
};

// Returns the cores for the process that uses the GPU with that index. `mode` is a value of
// TorchrunSpec.numa_binding.
absl::StatusOr<std::vector<int>> CoresNearGpu(std::string_view mode, int gpu,
                                              const NumaMachine& machine);

// Describes this machine. Fails if it has no GPU.
absl::StatusOr<NumaMachine> FindNumaMachine();

}  // namespace lockstep::daemon
