#pragma once

#include <functional>

#include "worker/collective/backend.h"
#include "worker/collective/nccl_api.h"

namespace lockstep::collective {

// The stream on which a communicator's kernels run.
struct NcclStream {
  nccl::Stream handle = nullptr;
  // Returns whether all work on the stream has ended, and throws if the device has failed.
  std::function<bool()> is_idle;
};

// Returns a backend on `api`, for tensors on `device`. Each group calls `current_stream` on its own
// thread. This function sets environment variables, so call it before NCCL has read them.
BackendKind Nccl(nccl::Api api, c10::Device device, std::function<NcclStream()> current_stream);

}  // namespace lockstep::collective
