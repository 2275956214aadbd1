#include "worker/collective/cuda.h"

#include <dlfcn.h>

#include <array>

#include <absl/strings/str_join.h>

#include "common/base/status.h"
#include "common/os/gpu_driver.h"
#include "worker/collective/errors.h"
#include "worker/collective/nccl.h"
#include "worker/collective/streams.h"

namespace lockstep::collective {
namespace {

void* TorchCuda() { return dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD); }

absl::Status CheckCudaBuild() {
  if (HasCudaBuild()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this Lockstep's PyTorch was built without CUDA, so it cannot use a GPU; install a CUDA "
      "build of PyTorch and a Lockstep for it, or pass --device cpu");
}

template <typename Function>
Function* FromTorchCuda(const char* name) {
  void* address = dlsym(TorchCuda(), name);
  TORCH_CHECK(address != nullptr, "PyTorch's CUDA library has no ", name);
  return reinterpret_cast<Function*>(address);
}

NcclStream CurrentCudaStream(c10::Device gpu) {
  // This function belongs to PyTorch's stable C interface.
  auto* const get_handle =
      FromTorchCuda<int32_t(int32_t, void**)>("aoti_torch_get_current_cuda_stream");
  NcclStream stream{.is_idle = [current = CurrentStream(gpu)] { return current.query(); }};
  TORCH_CHECK(get_handle(gpu.index(), &stream.handle) == 0, "PyTorch gives no stream for ", gpu);
  return stream;
}

}  // namespace

bool HasCudaBuild() { return TorchCuda() != nullptr; }

absl::Status SelectGpu(c10::Device gpu) {
  RETURN_IF_ERROR(CheckCudaBuild());
  RETURN_IF_ERROR(CountGpus().status());
  try {
    c10::impl::VirtualGuardImpl(gpu.type()).setDevice(gpu);
  } catch (const c10::Error& error) {
    return absl::FailedPreconditionError(
        absl::StrCat("PyTorch cannot use ", gpu.str(), " (", Summary(error),
                     "); install a driver that supports its CUDA, or pass --device cpu"));
  }
  return absl::OkStatus();
}

absl::StatusOr<nccl::Api> NcclOfPyTorch() {
  RETURN_IF_ERROR(CheckCudaBuild());
  return nccl::Api::Load(TorchCuda());
}

std::string CublasVersion() {
  auto* const get_property = FromTorchCuda<int(int, int*)>("cublasGetProperty");
  // The properties 0 to 2 are the major, minor and patch numbers.
  std::array<int, 3> parts{};
  for (int property = 0; int& part : parts) get_property(property++, &part);
  return absl::StrJoin(parts, ".");
}

absl::StatusOr<BackendKind> BackendFor(c10::Device device) {
  if (device.is_cpu()) return WithSharedMemory(Gloo());
  ASSIGN_OR_RETURN(nccl::Api api, NcclOfPyTorch());
  return Nccl(std::move(api), device, [device] { return CurrentCudaStream(device); });
}

}  // namespace lockstep::collective
