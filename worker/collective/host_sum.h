#pragma once

#include "worker/collective/backend.h"
#include "worker/collective/host_memory.h"

namespace lockstep::collective {

// Computes `sum` over the members that share `memory`, which all get the same bits. No member
// touches another's tensors, so a member that wakes from a freeze can do no harm.
void SumOnHost(HostMemory& memory, const Sum& sum);

}  // namespace lockstep::collective
