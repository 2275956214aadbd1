// These tests cover how common/os finds devices and runs processes.

#include <cstdlib>

#include "common/os/devices.h"
#include "common/os/files.h"
#include "common/os/gpu_driver.h"
#include "common/os/process.h"
#include "tests/support/matchers.h"

namespace lockstep {
namespace {

using test::FailsWith;
using test::IsOk;

class Cgroups : public testing::Test {
 protected:
  void Put(const std::string& file, std::string_view text) {
    ASSERT_THAT(CreateFolders((root_.path() / file).parent_path()), IsOk());
    ASSERT_THAT(WriteFile(root_.path() / file, text), IsOk());
  }

  test::TemporaryFolder root_;
};

TEST_F(Cgroups, Version2_TightestAncestorCounts) {
  Put("proc/self/cgroup", "0::/pod/container\n");
  Put("sys/fs/cgroup/pod/container/cpu.max", "max 100000\n");
  EXPECT_EQ(CpuQuota(root_.path()), std::nullopt);
  Put("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  Put("sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(CpuQuota(root_.path()), 2.5);
}

TEST_F(Cgroups, Version1_MountedAtTheContainersOwnGroup) {
  Put("proc/self/cgroup", "5:cpuset:/docker/1\n4:cpu,cpuacct:/docker/1\n");
  Put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(CpuQuota(root_.path()), std::nullopt);
  Put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  EXPECT_EQ(CpuQuota(root_.path()), 2);
}

TEST(Gpus, NodeHasADeviceButNoneCanBeUsed_IsAnErrorUnlessAllAreHidden) {
  const test::TemporaryFolder dev;
  setenv("CUDA_VISIBLE_DEVICES", "999", 1);
  ASSERT_THAT(WriteFile(dev.path() / "nvidiactl", ""), IsOk());
  EXPECT_EQ(CountGpus(dev.path()).value(), 0);
  ASSERT_THAT(WriteFile(dev.path() / "nvidia3", ""), IsOk());
  EXPECT_THAT(CountGpus(dev.path()), FailsWith("GPUs cannot be used"));
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  EXPECT_EQ(CountGpus(dev.path()).value(), 0);
}

TEST(Process, CannotStart_SaysWhy) {
  EXPECT_THAT(Process::Start({.command = {"no-such-program"}}),
              FailsWith("cannot run 'no-such-program'"));
  EXPECT_THAT(Process::Start({.command = {"true"}, .working_dir = "/no/such"}),
              FailsWith("cannot enter the folder /no/such"));
}

TEST(Process, Ends_TakesItsDescendantsAlong) {
  auto process = Process::Start({.command = {"sh", "-c", "sleep 1000 & exit $CODE"},
                                 .environment = {{"CODE", "3"}},
                                 .capture_stdout = true});
  ASSERT_THAT(process, IsOk());
  EXPECT_EQ(process->Wait(absl::Seconds(60)).value().exit_code, 3);
  // The pipe only ends once the sleeper has let go of it.
  EXPECT_TRUE(AwaitReadable(process->out().get(), absl::Seconds(60)));
}

}  // namespace
}  // namespace lockstep
