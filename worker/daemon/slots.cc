#include "worker/daemon/slots.h"

#include <algorithm>

#include <absl/log/check.h>

#include "common/base/status.h"

namespace lockstep::daemon {

absl::StatusOr<std::vector<Slot>> MakeSlots(const Devices& devices, int count) {
  CHECK_GT(count, 0);
  const bool cuda = !devices.gpus.empty();
  if (cuda && count > std::ssize(devices.gpus)) {
    return BadInput(count, " slots need a GPU each, but ", devices.gpus.size(),
                    " are visible; ask for fewer, or pass --device cpu");
  }
  const int threads = std::max(1, devices.usable_cores / count);
  // Trainers are pinned only where that helps. Under a quota the cores are shared with other
  // programs, and with too many slots some cores would carry more than others. A GPU's trainer is
  // best left near its GPU, which the kernel arranges.
  const bool pin =
      !cuda && devices.usable_cores == std::ssize(devices.cores) && count <= devices.usable_cores;

  std::vector<Slot> slots(count);
  for (ptrdiff_t index = 0; Slot& slot : slots) {
    if (cuda) slot.gpu = devices.gpus[index];
    slot.defaults = {{"OMP_NUM_THREADS", absl::StrCat(threads)},
                     // An idle OpenMP thread would spin on the core that the all-reduce needs.
                     {"KMP_BLOCKTIME", "1"},
                     {"GOMP_SPINCOUNT", "10000"},
                     {"PYTHONUNBUFFERED", "1"}};
    if (pin) {
      slot.cores.assign(devices.cores.begin() + (index * threads),
                        devices.cores.begin() + ((index + 1) * threads));
    }
    ++index;
  }
  return slots;
}

}  // namespace lockstep::daemon
