#pragma once

#include <map>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/os/devices.h"

namespace lockstep::daemon {

// What confines a trainer to its share of the machine.
struct Slot {
  // Its affinity mask; empty to leave that to the scheduler.
  std::vector<int> cores;
  // What names its GPU in CUDA_VISIBLE_DEVICES; empty without one.
  std::string gpu;
  // Set unless the user has.
  std::map<std::string, std::string> defaults;
};

// Cuts the machine into `count` slots: one GPU each if there are any, and an equal share of the
// usable cores.
absl::StatusOr<std::vector<Slot>> MakeSlots(const Devices& devices, int count);

}  // namespace lockstep::daemon
