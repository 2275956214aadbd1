// These tests bind to the cores of a made-up machine.

#include "worker/daemon/numa.h"

#include <fstream>
#include <numeric>

#include <absl/strings/str_cat.h>

#include "common/os/files.h"
#include "tests/support/matchers.h"

namespace lockstep::daemon {
namespace {

// One socket has the NUMA nodes 0 and 1, and another has node 2. Each node has three physical cores
// of two threads, and its last core has a cache of its own. GPUs 0 and 2 are on node 1.
class NumaBinding : public testing::Test {
 protected:
  NumaBinding() {
    machine_ = {.gpus = {"a", "b", "c"}, .sys = MakeTemporaryFolder("numa-").value()};
    machine_.cores.resize(18);
    std::iota(machine_.cores.begin(), machine_.cores.end(), 0);
    Put("bus/pci/devices/a/numa_node", "1");
    Put("bus/pci/devices/b/numa_node", "-1");
    Put("bus/pci/devices/c/numa_node", "1");
    const auto range = [](int first, int count) {
      return absl::StrCat(first, "-", first + count - 1);
    };
    for (const int core : machine_.cores) {
      const int node = core / 6;
      const std::string folder = absl::StrCat("devices/system/cpu/cpu", core);
      Put(absl::StrCat("devices/system/node/node", node, "/cpulist"), range(6 * node, 6));
      Put(folder + "/topology/physical_package_id", absl::StrCat(node / 2));
      Put(folder + "/topology/thread_siblings_list", range(core / 2 * 2, 2));
      Put(folder + "/cache/index3/type", "Unified");
      Put(folder + "/cache/index3/level", "3");
      Put(folder + "/cache/index3/shared_cpu_list",
          core % 6 < 4 ? range(6 * node, 4) : range((6 * node) + 4, 2));
    }
  }
  ~NumaBinding() override { std::filesystem::remove_all(machine_.sys); }

  void Put(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((machine_.sys / name).parent_path());
    std::ofstream(machine_.sys / name) << text << '\n';
  }

  std::vector<int> Near(std::string_view mode, int gpu) const {
    return CoresNearGpu(mode, gpu, machine_).value();
  }

  NumaMachine machine_;
};

TEST_F(NumaBinding, EachMode_GivesItsCores) {
  EXPECT_EQ(Near("node", 0), (std::vector{6, 7, 8, 9, 10, 11}));
  EXPECT_EQ(Near("node", 1), (std::vector{0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(Near("socket", 2), (std::vector{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}));
  for (const char* mode : {"exclusive", "core-complex"}) {
    EXPECT_EQ(Near(mode, 0), (std::vector{6, 7, 8, 9}));
    EXPECT_EQ(Near(mode, 2), (std::vector{10, 11}));
  }
}

TEST_F(NumaBinding, FewUsableCores_AreKeptToOrRefused) {
  machine_.cores = {6, 7, 12};
  EXPECT_EQ(Near("socket", 0), (std::vector{6, 7}));
  EXPECT_THAT(CoresNearGpu("exclusive", 0, machine_), test::FailsWith("only 1 usable"));
  EXPECT_THAT(CoresNearGpu("node", 1, machine_), test::FailsWith("no core near GPU 1"));
}

}  // namespace
}  // namespace lockstep::daemon
