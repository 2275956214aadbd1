#include "common/os/devices.h"

#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include <absl/algorithm/container.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "common/base/status.h"
#include "common/os/files.h"
#include "common/os/gpu_driver.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::vector<std::string>> FindGpus() {
  ASSIGN_OR_RETURN(const int count, CountGpus());
  std::vector<std::string> gpus;
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    gpus = absl::StrSplit(visible, ',', absl::SkipWhitespace());
    gpus.resize(std::min<size_t>(gpus.size(), count));
  } else {
    for (int i = 0; i < count; ++i) gpus.push_back(absl::StrCat(i));
  }
  return gpus;
}

// cgroup v2 has "QUOTA PERIOD" in one file and v1 has a file for each. "max" and -1 mean no limit.
std::optional<double> QuotaOf(const fs::path& group) {
  const std::string text =
      ReadFile(group / "cpu.max")
          .value_or(absl::StrCat(ReadFile(group / "cpu.cfs_quota_us").value_or(""), " ",
                                 ReadFile(group / "cpu.cfs_period_us").value_or("")));
  const std::vector<std::string_view> words =
      absl::StrSplit(text, absl::ByAnyChar(" \n"), absl::SkipEmpty());
  double quota = 0;
  double period = 0;
  if (words.size() != 2 || !absl::SimpleAtod(words[0], &quota) ||
      !absl::SimpleAtod(words[1], &period) || quota <= 0 || period <= 0) {
    return std::nullopt;
  }
  return quota / period;
}

}  // namespace

std::optional<double> CpuQuota(const fs::path& root) {
  std::optional<double> tightest;
  const std::string groups = ReadFile(root / "proc/self/cgroup").value_or("");
  for (const std::string_view line : absl::StrSplit(groups, '\n')) {
    const std::vector<std::string_view> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string_view> controllers = absl::StrSplit(fields[1], ',');
    if (!fields[1].empty() && !absl::c_linear_search(controllers, "cpu")) continue;
    // In a container the mount may begin at the process's own group, so every level is tried.
    const fs::path mount = root / "sys/fs/cgroup" / (fields[1].empty() ? "" : "cpu");
    for (fs::path group = fs::path(fields[2]).relative_path();; group = group.parent_path()) {
      if (const auto quota = QuotaOf(mount / group)) {
        tightest = std::min(*quota, tightest.value_or(*quota));
      }
      if (group.empty()) break;
    }
  }
  return tightest;
}

absl::StatusOr<Devices> FindDevices(const std::string& wanted) {
  Devices devices;
  if (wanted != "cpu") {
    ASSIGN_OR_RETURN(devices.gpus, FindGpus());
  }
  if (wanted == "cuda" && devices.gpus.empty()) {
    return absl::FailedPreconditionError(
        "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu");
  }
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) != 0) {
    return absl::ErrnoToStatus(errno, "cannot read the CPU affinity");
  }
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &mask)) devices.cores.push_back(core);
  }
  const auto cores = static_cast<double>(devices.cores.size());
  devices.usable_cores = static_cast<int>(std::clamp(CpuQuota("/").value_or(cores), 1.0, cores));
  return devices;
}

}  // namespace lockstep
