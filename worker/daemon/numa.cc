#include "worker/daemon/numa.h"

#include <algorithm>
#include <map>

#include <absl/algorithm/container.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "common/base/status.h"
#include "common/os/devices.h"
#include "common/os/files.h"
#include "common/os/gpu_driver.h"

namespace lockstep::daemon {
namespace {

namespace fs = std::filesystem;

using Cores = std::vector<int>;

absl::StatusOr<int> ReadNumber(const fs::path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  if (int number = 0; absl::SimpleAtoi(text, &number)) return number;
  return BadInput(file.string(), " holds no number");
}

// Reads a list such as "0-3,8".
absl::StatusOr<std::vector<int>> ReadRanges(const fs::path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  std::vector<int> numbers;
  for (const std::string_view range : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const std::vector<std::string_view> ends = absl::StrSplit(range, '-');
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last))
      return BadInput(file.string(), " holds no list of numbers");
    while (first <= last) numbers.push_back(first++);
  }
  return numbers;
}

fs::path CoreFolder(const NumaMachine& machine, int core) {
  return machine.sys / absl::StrCat("devices/system/cpu/cpu", core);
}

absl::StatusOr<int> NumaNodeOf(const NumaMachine& machine, int gpu) {
  ASSIGN_OR_RETURN(const int node, ReadNumber(machine.sys / "bus/pci/devices" /
                                              machine.gpus.at(gpu) / "numa_node"));
  return std::max(node, 0);  // A machine with one NUMA node says -1.
}

absl::StatusOr<int> SocketOf(const NumaMachine& machine, int core) {
  return ReadNumber(CoreFolder(machine, core) / "topology/physical_package_id");
}

// Returns the file that lists the cores which share this one's largest cache for data.
absl::StatusOr<fs::path> LargestCacheList(const NumaMachine& machine, int core) {
  std::map<int, fs::path> by_level;
  std::error_code ignored;
  for (const auto& cache : fs::directory_iterator(CoreFolder(machine, core) / "cache", ignored)) {
    const std::string type = ReadFile(cache.path() / "type").value_or("");
    if (!type.starts_with("Unified") && !type.starts_with("Data")) continue;
    ASSIGN_OR_RETURN(const int level, ReadNumber(cache.path() / "level"));
    by_level[level] = cache.path() / "shared_cpu_list";
  }
  if (by_level.empty()) return BadInput("the kernel lists no cache of core ", core);
  return by_level.rbegin()->second;
}

// Groups `cores` by their physical core or by their largest cache, in ascending order.
absl::StatusOr<std::vector<Cores>> GroupCores(const NumaMachine& machine, const Cores& cores,
                                              bool by_cache) {
  std::map<std::vector<int>, Cores> by_sharers;
  for (const int core : cores) {
    fs::path list = CoreFolder(machine, core) / "topology/thread_siblings_list";
    if (by_cache) {
      ASSIGN_OR_RETURN(list, LargestCacheList(machine, core));
    }
    ASSIGN_OR_RETURN(const std::vector<int> sharers, ReadRanges(list));
    by_sharers[sharers].push_back(core);
  }
  std::vector<Cores> groups;
  groups.reserve(by_sharers.size());
  for (auto& [sharers, group] : by_sharers) groups.push_back(std::move(group));
  return groups;
}

absl::StatusOr<Cores> CoresOfSocket(const NumaMachine& machine, int core) {
  ASSIGN_OR_RETURN(const int socket, SocketOf(machine, core));
  Cores cores;
  for (const int other : machine.cores) {
    ASSIGN_OR_RETURN(const int its_socket, SocketOf(machine, other));
    if (its_socket == socket) cores.push_back(other);
  }
  return cores;
}

}  // namespace

absl::StatusOr<std::vector<int>> CoresNearGpu(std::string_view mode, int gpu,
                                              const NumaMachine& machine) {
  ASSIGN_OR_RETURN(const int node, NumaNodeOf(machine, gpu));
  ASSIGN_OR_RETURN(Cores cores, ReadRanges(machine.sys / absl::StrCat("devices/system/node/node",
                                                                      node, "/cpulist")));
  std::erase_if(cores, [&](int core) { return !absl::c_linear_search(machine.cores, core); });
  if (cores.empty()) return BadInput("this process may use no core near GPU ", gpu);
  if (mode == "node") return cores;
  if (mode == "socket") return CoresOfSocket(machine, cores.front());

  // The other modes divide the NUMA node among its GPUs, of which this one has `place`.
  size_t neighbours = 0;
  size_t place = 0;
  for (int other = 0; other < std::ssize(machine.gpus); ++other) {
    ASSIGN_OR_RETURN(const int its_node, NumaNodeOf(machine, other));
    if (other == gpu) place = neighbours;
    if (its_node == node) ++neighbours;
  }
  const bool by_cache = mode == "core-complex";
  ASSIGN_OR_RETURN(std::vector<Cores> groups, GroupCores(machine, cores, by_cache));
  if (by_cache) {
    std::ranges::stable_sort(groups, std::greater(), &Cores::size);
    return groups[place % groups.size()];
  }
  if (groups.size() < neighbours) {
    return BadInput("NUMA node ", node, " has ", neighbours, " GPUs, but only ", groups.size(),
                    " usable physical cores");
  }
  const auto first_of = [&](size_t index) {
    return (index * (groups.size() / neighbours)) + std::min(index, groups.size() % neighbours);
  };
  cores.clear();
  for (size_t i = first_of(place); i < first_of(place + 1); ++i)
    cores.insert(cores.end(), groups[i].begin(), groups[i].end());
  std::ranges::sort(cores);
  return cores;
}

absl::StatusOr<NumaMachine> FindNumaMachine() {
  ASSIGN_OR_RETURN(const Devices devices, FindDevices("cuda"));
  NumaMachine machine{.cores = devices.cores};
  for (int gpu = 0; gpu < std::ssize(devices.gpus); ++gpu) {
    ASSIGN_OR_RETURN(machine.gpus.emplace_back(), PciAddressOfGpu(gpu));
  }
  return machine;
}

}  // namespace lockstep::daemon
