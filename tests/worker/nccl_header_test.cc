// Compares Lockstep's declarations with the real nccl.h, which only the CUDA toolchain has.

#include <nccl.h>

#include <cstddef>

#include <gtest/gtest.h>

#include "worker/collective/nccl_api.h"

namespace lockstep::collective::nccl {
namespace {

// Maps each of NCCL's types to ours.
template <typename Theirs>
struct Ours {
  using Type = Theirs;
};
template <typename Theirs>
using OursFor = Ours<Theirs>::Type;
// clang-format off
template <> struct Ours<ncclResult_t> { using Type = Result; };
template <> struct Ours<ncclResult_t*> { using Type = Result*; };
template <> struct Ours<ncclRedOp_t> { using Type = Reduction; };
template <> struct Ours<ncclDataType_t> { using Type = DataType; };
template <> struct Ours<ncclComm_t> { using Type = Comm; };
template <> struct Ours<ncclComm_t*> { using Type = Comm*; };
template <> struct Ours<cudaStream_t> { using Type = Stream; };
template <> struct Ours<ncclUniqueId*> { using Type = UniqueId*; };
template <> struct Ours<ncclConfig_t*> { using Type = Config*; };
// clang-format on
template <typename Return, typename... Parameters>
struct Ours<Return(Parameters...)> {
  using Type = OursFor<Return> (*)(OursFor<Parameters>...);
};

#define EXPECT_SAME_SIGNATURE(name) \
  testing::StaticAssertTypeEq<decltype(Api::name), OursFor<decltype(nccl##name)>>()

TEST(NcclHeader, Functions_HaveOurSignatures) {
  EXPECT_SAME_SIGNATURE(GetErrorString);
  EXPECT_SAME_SIGNATURE(GetLastError);
  EXPECT_SAME_SIGNATURE(GetUniqueId);
  EXPECT_SAME_SIGNATURE(CommInitRankScalable);
  EXPECT_SAME_SIGNATURE(CommGetAsyncError);
  EXPECT_SAME_SIGNATURE(CommAbort);
  EXPECT_SAME_SIGNATURE(GroupStart);
  EXPECT_SAME_SIGNATURE(GroupEnd);
  EXPECT_SAME_SIGNATURE(AllReduce);
  EXPECT_SAME_SIGNATURE(Broadcast);
  EXPECT_SAME_SIGNATURE(AllGather);
  EXPECT_SAME_SIGNATURE(Send);
  EXPECT_SAME_SIGNATURE(Recv);
}

TEST(NcclHeader, Constants_HaveOurValues) {
  const auto expect = [](auto ours, auto theirs) {
    EXPECT_EQ(sizeof(ours), sizeof(theirs));
    EXPECT_EQ(static_cast<int>(ours), static_cast<int>(theirs));
  };
  expect(Result::kSuccess, ncclSuccess);
  expect(Result::kInProgress, ncclInProgress);
  expect(Reduction::kSum, ncclSum);
  expect(DataType::kUint8, ncclUint8);
  expect(DataType::kInt32, ncclInt32);
  expect(DataType::kInt64, ncclInt64);
  expect(DataType::kFloat16, ncclFloat16);
  expect(DataType::kFloat32, ncclFloat32);
  expect(DataType::kFloat64, ncclFloat64);
  expect(DataType::kBFloat16, ncclBfloat16);
  EXPECT_EQ(sizeof(UniqueId), sizeof(ncclUniqueId));
  EXPECT_EQ(kOldestVersion, NCCL_VERSION(2, 26, 2));
}

TEST(NcclHeader, Config_BeginsAsOursDoes) {
  const ncclConfig_t theirs = NCCL_CONFIG_INITIALIZER;
  const Config ours;
  EXPECT_EQ(ours.magic, theirs.magic);
  EXPECT_EQ(ours.min_ctas, theirs.minCTAs);
  EXPECT_EQ(offsetof(Config, version), offsetof(ncclConfig_t, version));
  EXPECT_EQ(offsetof(Config, blocking), offsetof(ncclConfig_t, blocking));
  EXPECT_EQ(offsetof(Config, net_name), offsetof(ncclConfig_t, netName));
  EXPECT_EQ(offsetof(Config, traffic_class), offsetof(ncclConfig_t, trafficClass));
  EXPECT_EQ(sizeof(Config), offsetof(ncclConfig_t, trafficClass) + sizeof(int));
}

}  // namespace
}  // namespace lockstep::collective::nccl
