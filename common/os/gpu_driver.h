#pragma once

#include <filesystem>
#include <string>

#include <absl/status/statusor.h>

// What NVIDIA's driver says of the GPUs. It honours CUDA_VISIBLE_DEVICES and containers as a
// trainer will, and is loaded at run time so that one build serves machines with and without it.
namespace lockstep {

// The result is 0 on a machine without GPUs, or if CUDA_VISIBLE_DEVICES hides them all. It is an
// error if the driver is broken, or finds no GPU although `dev` holds a device file for one.
absl::StatusOr<int> CountGpus(const std::filesystem::path& dev = "/dev");

struct GpuModel {
  std::string name;
  int multiprocessors = 0;
};

absl::StatusOr<GpuModel> ModelOfGpu(int index);

}  // namespace lockstep
