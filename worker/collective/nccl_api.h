#pragma once

#include <array>
#include <climits>
#include <cstddef>
#include <string>

#include <absl/status/statusor.h>

// The part of NCCL's C API that Lockstep calls. It is declared here because nccl.h includes CUDA's
// headers, which a build otherwise has no need of. The types are those of the oldest supported
// NCCL, and a test compares them with the real header.
namespace lockstep::collective::nccl {

// In NCCL's own encoding. Before this version an abort can hang.
inline constexpr int kOldestVersion = 22602;

// NOLINTBEGIN(performance-enum-size): the C API decides the sizes.
enum class Result : int { kSuccess = 0, kInProgress = 7 };
enum class Reduction : int { kSum = 0 };
enum class DataType : int {
  kUint8 = 1,
  kInt32 = 2,
  kInt64 = 4,
  kFloat16 = 6,
  kFloat32 = 7,
  kFloat64 = 8,
  kBFloat16 = 9
};
// NOLINTEND(performance-enum-size)

using Comm = struct OpaqueComm*;
using Stream = void*;
using UniqueId = std::array<char, 128>;

// A later NCCL reads `size` bytes of it, and gives the fields that it has added their defaults.
struct Config {
  static constexpr int kUnset = INT_MIN;

  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = kUnset;
  int cga_cluster_size = kUnset;
  int min_ctas = kUnset;
  int max_ctas = kUnset;
  const char* net_name = nullptr;
  int split_share = kUnset;
  int traffic_class = kUnset;
};

// Each function is the one that has "nccl" before its name in the library.
struct Api {
  // Resolves them in `library`, a handle from dlopen, or in the libraries that it depends on.
  static absl::StatusOr<Api> Load(void* library);

  // Such as "2.28.9".
  std::string version;

  const char* (*GetErrorString)(Result);
  const char* (*GetLastError)(Comm);
  Result (*GetUniqueId)(UniqueId*);
  Result (*CommInitRankScalable)(Comm*, int size, int rank, int id_count, UniqueId*, Config*);
  Result (*CommGetAsyncError)(Comm, Result*);
  Result (*CommAbort)(Comm);
  Result (*GroupStart)();
  Result (*GroupEnd)();
  Result (*AllReduce)(const void*, void*, size_t, DataType, Reduction, Comm, Stream);
  Result (*Broadcast)(const void*, void*, size_t, DataType, int root, Comm, Stream);
  Result (*AllGather)(const void*, void*, size_t, DataType, Comm, Stream);
  Result (*Send)(const void*, size_t, DataType, int peer, Comm, Stream);
  Result (*Recv)(void*, size_t, DataType, int peer, Comm, Stream);
};

}  // namespace lockstep::collective::nccl
