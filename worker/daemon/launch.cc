#include "worker/daemon/launch.h"

#include <algorithm>
#include <cstdlib>

#include <absl/algorithm/container.h>
#include <absl/log/check.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "common/net/protocol.h"

namespace lockstep::daemon {
namespace {

// With restart recovery, a group's processes on a node see all of the group's GPUs there, so that
// cuda:LOCAL_RANK is each one's own. Any other trainer sees only its slot's GPU, and so does a
// process with a virtual local rank.
void SetVisibleDevices(const v1::Assignment& assignment, std::span<const Slot> slots,
                       ProcessOptions& options) {
  std::vector<int> visible(assignment.local_slots().begin(), assignment.local_slots().end());
  const bool is_virtual = !visible.empty() && assignment.torchrun().virtual_local_rank();
  if (is_virtual) options.environment["LOCAL_RANK"] = "0";
  if (visible.empty() || is_virtual) visible = {assignment.slot()};
  const bool cuda = !slots[assignment.slot()].gpu.empty();
  const auto add_gpu = [&](std::string* list, int slot) { *list += slots[slot].gpu; };
  options.environment["CUDA_VISIBLE_DEVICES"] = cuda ? absl::StrJoin(visible, ",", add_gpu) : "";
  options.environment[kDeviceVariable] =
      cuda ? absl::StrCat("cuda:", std::ranges::find(visible, assignment.slot()) - visible.begin())
           : "cpu";
}

// Returns the value that the trainer would see: the job's, or else the worker's, or else null.
const char* EffectiveVariable(const ProcessOptions& options, const std::string& name) {
  const auto own = options.environment.find(name);
  return own == options.environment.end() ? std::getenv(name.c_str()) : own->second.c_str();
}

// A worker that is installed in a Python environment runs its trainers in that environment, even if
// it is not activated.
void PutOwnPythonOnPath(ProcessOptions& options) {
  const std::string folder = std::filesystem::path(SiblingProgram("python3")).parent_path();
  const char* path = std::getenv("PATH");
  if (folder.empty() || path == nullptr || options.environment.contains("PATH")) return;
  if (!absl::c_linear_search(absl::StrSplit(path, ':'), folder))
    options.environment["PATH"] = absl::StrCat(folder, ":", path);
}

}  // namespace

ProcessOptions LaunchOptions(const v1::Assignment& assignment, std::span<const Slot> slots,
                             const std::filesystem::path& scratch) {
  CHECK(assignment.slot() >= 0 && assignment.slot() < std::ssize(slots));
  CHECK(!assignment.command().empty());
  const Slot& slot = slots[assignment.slot()];
  ProcessOptions options{
      .command = {assignment.command().begin(), assignment.command().end()},
      .environment = {assignment.environment().begin(), assignment.environment().end()},
      .working_dir = assignment.working_dir(),
      .cores = slot.cores,
      .capture_stdout = true,
      .capture_stderr = true};
  // The worker's own build of the built-in trainer is the one that speaks its protocol.
  if (options.command[0] == kBuiltinTrainer) options.command[0] = SiblingProgram(kBuiltinTrainer);
  // If the user asks for more threads than the slot has cores, the trainer is not pinned to them.
  if (const char* threads = EffectiveVariable(options, "OMP_NUM_THREADS"); threads != nullptr) {
    if (size_t count = 0; absl::SimpleAtoi(threads, &count) && count > slot.cores.size())
      options.cores.clear();
  }
  options.environment[kScratchVariable] = scratch;
  SetVisibleDevices(assignment, slots, options);
  PutOwnPythonOnPath(options);
  std::map<std::string, std::string> defaults = slot.defaults;
  if (!assignment.local_slots().empty()) {
    options.environment["TORCHELASTIC_ERROR_FILE"] =
        scratch / absl::StrCat("error-", assignment.slot(), ".json");
    defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1";
  }
  // The order of a set of strings must be the same after a restart on another node.
  if (assignment.snapshots()) defaults["PYTHONHASHSEED"] = "0";
  for (const auto& [name, value] : defaults) {
    if (EffectiveVariable(options, name) == nullptr) options.environment.emplace(name, value);
  }
  return options;
}

}  // namespace lockstep::daemon
