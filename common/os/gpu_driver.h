#pragma once

#include <filesystem>
#include <string>

#include <absl/status/statusor.h>

// These functions ask NVIDIA's driver about the GPUs. The driver honours CUDA_VISIBLE_DEVICES and
// containers just as it will in a trainer. It is loaded at run time, so that one build serves
// machines with and without it.
namespace lockstep {

// Returns the number of visible GPUs, which is 0 on a machine without any, or if
// CUDA_VISIBLE_DEVICES hides them all. Fails if the driver is broken, or finds no GPU although
// `dev` holds a device file for one.
absl::StatusOr<int> CountGpus(const std::filesystem::path& dev = "/dev");

struct GpuModel {
  std::string name;
  int multiprocessors = 0;
};

// Describes the visible GPU with that index.
absl::StatusOr<GpuModel> ModelOfGpu(int index);

// Returns the PCI address of the visible GPU with that index, as /sys/bus/pci/devices spells it.
absl::StatusOr<std::string> PciAddressOfGpu(int index);

}  // namespace lockstep
