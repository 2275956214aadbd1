#pragma once

#include <string>

#include <absl/status/statusor.h>
#include <c10/core/Device.h>

#include "worker/collective/backend.h"
#include "worker/collective/nccl_api.h"

// What Lockstep takes from a CUDA build of PyTorch beyond c10's device-independent interfaces. All
// of it is looked up at run time, so the same code compiles beside a PyTorch without CUDA.
namespace lockstep::collective {

bool HasCudaBuild();

// Makes `gpu` this thread's current device, or says why it cannot be trained on.
absl::Status SelectGpu(c10::Device gpu);

// Returns the NCCL that this process's PyTorch has loaded.
absl::StatusOr<nccl::Api> NcclOfPyTorch();

// Returns the version of the cuBLAS that PyTorch has loaded.
std::string CublasVersion();

// Returns NCCL for a GPU, and shared memory with Gloo for a CPU.
absl::StatusOr<BackendKind> BackendFor(c10::Device device);

}  // namespace lockstep::collective
