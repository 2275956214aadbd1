#include "worker/collective/nccl_api.h"

#include <dlfcn.h>

#include "common/base/status.h"

namespace lockstep::collective::nccl {
namespace {

// NCCL changed its encoding with version 2.9.
std::string VersionText(int code) {
  const int major = code < 10'000 ? 1000 : 10'000;
  return absl::StrCat(code / major, ".", code % major / 100, ".", code % 100);
}

absl::Status Unsuitable(const std::string& cause) {
  return absl::FailedPreconditionError(absl::StrCat(
      cause, ", but GPUs need NCCL ", VersionText(kOldestVersion),
      " or later; install a CUDA build of PyTorch with the NCCL that it asks for, and keep any "
      "other out of LD_PRELOAD and LD_LIBRARY_PATH"));
}

template <typename Function>
absl::Status Resolve(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr ? absl::OkStatus()
                             : Unsuitable(absl::StrCat("PyTorch has loaded no NCCL with ", name));
}

}  // namespace

absl::StatusOr<Api> Api::Load(void* library) {
  Result (*get_version)(int*) = nullptr;
  RETURN_IF_ERROR(Resolve(library, "ncclGetVersion", get_version));
  int version = 0;
  get_version(&version);
  Api api{.version = VersionText(version)};
  if (version < kOldestVersion) return Unsuitable("PyTorch has loaded NCCL " + api.version);

  RETURN_IF_ERROR(Resolve(library, "ncclGetErrorString", api.GetErrorString));
  RETURN_IF_ERROR(Resolve(library, "ncclGetLastError", api.GetLastError));
  RETURN_IF_ERROR(Resolve(library, "ncclGetUniqueId", api.GetUniqueId));
  RETURN_IF_ERROR(Resolve(library, "ncclCommInitRankScalable", api.CommInitRankScalable));
  RETURN_IF_ERROR(Resolve(library, "ncclCommGetAsyncError", api.CommGetAsyncError));
  RETURN_IF_ERROR(Resolve(library, "ncclCommAbort", api.CommAbort));
  RETURN_IF_ERROR(Resolve(library, "ncclGroupStart", api.GroupStart));
  RETURN_IF_ERROR(Resolve(library, "ncclGroupEnd", api.GroupEnd));
  RETURN_IF_ERROR(Resolve(library, "ncclAllReduce", api.AllReduce));
  RETURN_IF_ERROR(Resolve(library, "ncclBroadcast", api.Broadcast));
  RETURN_IF_ERROR(Resolve(library, "ncclAllGather", api.AllGather));
  RETURN_IF_ERROR(Resolve(library, "ncclSend", api.Send));
  RETURN_IF_ERROR(Resolve(library, "ncclRecv", api.Recv));
  return api;
}

}  // namespace lockstep::collective::nccl
