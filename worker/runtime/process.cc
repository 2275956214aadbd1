// This implements the functions of the public API that concern the whole process.

#include "lockstep/process.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <iostream>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/protocol.h"
#include "common/os/files.h"
#include "common/os/gpu_driver.h"
#include "worker/collective/cuda.h"
#include "worker/rpc/coordinator_client.h"
#include "worker/runtime/activity.h"
#include "worker/runtime/failure.h"

namespace lockstep {
namespace {

// A node's trainers run the same program, so their calls of once_per_node match by their numbers.
int once_per_node_calls = 0;
// A call within another is covered by the outer one, and the trainers that wait never make it.
bool within_once_per_node = false;

// Without a worker, a program takes the first GPU if its PyTorch can use one.
absl::StatusOr<c10::Device> ChooseDevice() {
  if (const char* slot = std::getenv(kDeviceVariable)) return c10::Device(slot);
  if (!collective::HasCudaBuild()) return c10::kCPU;
  ASSIGN_OR_RETURN(const int gpus, CountGpus());
  return gpus > 0 ? c10::Device(c10::kCUDA, 0) : c10::kCPU;
}

}  // namespace

c10::Device device() {
  const absl::StatusOr<c10::Device> chosen = ChooseDevice();
  absl::Status status = chosen.status();
  // Selecting it makes "cuda" without an index mean this GPU too.
  if (status.ok() && !chosen->is_cpu()) status = collective::SelectGpu(*chosen);
  if (!status.ok()) engine::FailJob(std::string(status.message()));
  return *chosen;
}

void once_per_node(const std::function<void()>& prepare) {
  const absl::Cleanup end_task = engine::BeginLongTask("once_per_node", /*timeout=*/0);
  const char* scratch = std::getenv(kScratchVariable);
  if (scratch == nullptr || within_once_per_node) {
    prepare();
    return;
  }
  const std::filesystem::path path =
      std::filesystem::path(scratch) / absl::StrCat("once-", once_per_node_calls++);
  const auto check = [&](bool done) {
    if (!done) engine::FailJob(std::string(FileError("use the lock", path).message()));
  };
  const Descriptor lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  check(lock.valid());
  while (flock(lock.get(), LOCK_EX) != 0) check(errno == EINTR);
  within_once_per_node = true;
  // Closing the file would not release the lock while a process that `prepare` has forked lives.
  const absl::Cleanup release = [&] {
    within_once_per_node = false;
    flock(lock.get(), LOCK_UN);
  };
  // The file is empty until the work is done.
  if (lseek(lock.get(), 0, SEEK_END) > 0) return;
  prepare();
  check(ftruncate(lock.get(), 1) == 0);
}

void long_task(const std::string& name, const std::function<void()>& work,
               std::optional<double> timeout) {
  if (timeout && !(*timeout > 0)) engine::FailJob("a long task's timeout must be above 0 seconds");
  const absl::Cleanup end_task = engine::BeginLongTask(name, timeout.value_or(0));
  work();
}

void fail(std::string_view message) {
  (void)std::fflush(nullptr);
  engine::ReportFailure({.message = ValidUtf8(message), .permanent = true});
  if (!engine::HasWorker()) std::cerr << "lockstep: " << message << '\n';
  engine::ExitAtOnce(1);
}

}  // namespace lockstep
