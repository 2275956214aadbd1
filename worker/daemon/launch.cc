#include "worker/daemon/launch.h"

#include <algorithm>
#include <cstdlib>

#include <absl/algorithm/container.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "common/net/protocol.h"

namespace lockstep::daemon {
namespace {

// A gang's processes on a node see all their GPUs, so that cuda:LOCAL_RANK is each one's own.
void ShowDevices(const v1::Assignment& assignment, std::span<const Slot> slots,
                 ProcessOptions& options) {
  std::vector<int> visible(assignment.local_slots().begin(), assignment.local_slots().end());
  if (visible.empty()) visible = {assignment.slot()};
  const bool cuda = !slots[assignment.slot()].gpu.empty();
  const auto add_gpu = [&](std::string* list, int slot) { *list += slots[slot].gpu; };
  options.environment["CUDA_VISIBLE_DEVICES"] = cuda ? absl::StrJoin(visible, ",", add_gpu) : "";
  options.environment[kDeviceVariable] =
      cuda ? absl::StrCat("cuda:", std::ranges::find(visible, assignment.slot()) - visible.begin())
           : "cpu";
}

// What the trainer would see: the job's value, or else the worker's. Null without either.
const char* Variable(const ProcessOptions& options, const std::string& name) {
  const auto own = options.environment.find(name);
  return own == options.environment.end() ? std::getenv(name.c_str()) : own->second.c_str();
}

// A worker that is installed in a Python environment runs its trainers in that, activated or not.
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
  // The user's own number of threads would be of no use on fewer cores.
  if (const char* threads = Variable(options, "OMP_NUM_THREADS"); threads != nullptr) {
    if (size_t count = 0; absl::SimpleAtoi(threads, &count) && count > slot.cores.size())
      options.cores.clear();
  }
  options.environment[kScratchVariable] = scratch;
  ShowDevices(assignment, slots, options);
  PutOwnPythonOnPath(options);
  std::map<std::string, std::string> defaults = slot.defaults;
  if (!assignment.local_slots().empty()) {
    options.environment["TORCHELASTIC_ERROR_FILE"] =
        scratch / absl::StrCat("error-", assignment.slot(), ".json");
    defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1";
  }
  for (const auto& [name, value] : defaults) {
    if (Variable(options, name) == nullptr) options.environment.emplace(name, value);
  }
  return options;
}

}  // namespace lockstep::daemon
