#pragma once

#include <dlfcn.h>

#include <memory>

#include "tests/nccl/stand_in.h"
#include "worker/collective/nccl.h"

namespace lockstep::test {

inline absl::StatusOr<collective::nccl::Api> LoadStandIn() {
  return collective::nccl::Api::Load(dlopen("libnccl_stand_in.so", RTLD_LAZY | RTLD_NOLOAD));
}

// Returns the real NCCL backend, running on the stand-in.
inline collective::BackendKind NcclOnCpus() {
  return collective::Nccl(LoadStandIn().value(), c10::kCPU, [] {
    const std::shared_ptr<void> stream(stand_in::CreateStream(), stand_in::DestroyStream);
    return collective::NcclStream{stream.get(),
                                  [stream] { return stand_in::IsIdle(stream.get()); }};
  });
}

}  // namespace lockstep::test
