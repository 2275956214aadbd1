#pragma once

#include <map>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/os/devices.h"

namespace lockstep::daemon {

// A Slot is one trainer's share of the machine.
struct Slot {
  // The trainer is pinned to these cores. If there are none, the kernel's scheduler chooses.
  std::vector<int> cores;
  // This names the slot's GPU in CUDA_VISIBLE_DEVICES, and is empty without a GPU.
  std::string gpu;
  // The trainer gets these environment variables, unless the user has set them.
  std::map<std::string, std::string> defaults;
};

// Cuts the machine into `count` slots: one GPU each if there are any, and an equal share of the
// usable cores.
absl::StatusOr<std::vector<Slot>> MakeSlots(const Devices& devices, int count);

}  // namespace lockstep::daemon
