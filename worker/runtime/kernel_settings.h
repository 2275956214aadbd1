#pragma once

#include <c10/core/Device.h>

#include "common/base/text.h"
#include "common/job/fingerprint.h"

namespace lockstep::engine {

// Returns what the bits that `device` computes depend on besides the job: the hardware, the
// libraries' versions, and PyTorch's present settings. All trainers of a reproducible job must
// share it.
JobFingerprint DescribeKernels(c10::Device device);

}  // namespace lockstep::engine
