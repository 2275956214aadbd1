#pragma once

#include <array>
#include <climits>
#include <cstddef>
#include <string>

#include <absl/status/statusor.h>

// The part of NCCL's C API that Lockstep calls.
//
// Lockstep declares it itself because nccl.h includes CUDA's headers, which a build otherwise does
// not need. The functions are looked up at run time in the NCCL that PyTorch has loaded, so the
// same code builds beside a PyTorch without CUDA. The types are those of the oldest supported NCCL,
// and tests/worker/nccl_header_test.cc compares them with the real header.
namespace lockstep::collective::nccl {

// This is 2.26.2 in NCCL's own encoding. In earlier versions an abort can hang.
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

// This is ncclConfig_t. A later NCCL reads only `size` bytes, and gives its newer fields their
// defaults.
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

// Pointers to NCCL's functions. Each has the name of its function without the prefix "nccl".
struct Api {
  // Resolves the functions in `library`, a handle from dlopen, or in the libraries that it depends
  // on.
  static absl::StatusOr<Api> Load(void* library);

  // The version is a text such as "2.28.9".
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
