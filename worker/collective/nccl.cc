// All that only a CUDA build can compile. Streams, pinned memory, polling, aborting and the vote
// are in code that runs on CPUs too.

#include <cstdlib>
#include <stdexcept>

#include <ATen/cuda/CUDAContextLight.h>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "worker/collective/c10d.h"

namespace lockstep::collective {
namespace {

class NcclBackend final : public Backend {
 public:
  NcclBackend(c10::Device gpu, std::shared_ptr<Store> store, const Membership& self) {
    // On a stream of high priority, a bucket's kernel does not queue behind the backward pass.
    const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = kStepTimeout;
    options->config.blocking =
        0;  // A blocking initialisation could neither time out nor be aborted.
    group_ = c10::make_intrusive<c10d::ProcessGroupNCCL>(AsC10dStore(std::move(store)), self.rank,
                                                         self.size, options);
    try {
      group_->eagerConnectSingleDevice(gpu);
    } catch (...) {
      Abort();
      throw;
    }
  }

  // An orderly shutdown would wait for the peers, which may be gone.
  ~NcclBackend() override {
    try {
      Abort();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
                                       // Nothing more can be done.
    }
  }

  Poll Start(const Operation& operation, const std::function<void()>& /*wake*/) override {
    // isCompleted() is also true after an error, which wait() then throws.
    return [work = StartOn(*group_, operation)] { return work->isCompleted() && work->wait(); };
  }

  void Abort() final {
    if (!std::exchange(aborted_, true)) group_->abort();
  }

 private:
  c10::intrusive_ptr<c10d::ProcessGroupNCCL> group_;
  bool aborted_ = false;
};

}  // namespace

bool HasNccl() { return true; }

BackendKind Nccl(c10::Device gpu) {
  // With blocking waits c10d starts no watchdog, which would end the process on a peer's failure.
  // The next four settings disarm that watchdog, should a later version start it regardless.
  setenv("TORCH_NCCL_BLOCKING_WAIT", "1", 1);
  setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", 1);
  setenv("TORCH_NCCL_ENABLE_MONITORING", "0", 1);
  setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", 1);
  setenv("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0", 1);
  // Only this frees a thread whose peer died during initialisation. Large jobs may need more.
  setenv("TORCH_NCCL_NONBLOCKING_TIMEOUT", "120", 0);
  // Otherwise a generation's first step would connect, and the ranks may reach that far apart.
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
  unsetenv("NCCL_COMM_BLOCKING");
  return {.connect =
              [gpu](std::shared_ptr<Store> store, const Membership& self) {
                return std::make_unique<NcclBackend>(gpu, std::move(store), self);
              },
          .device = gpu,
          .poll_interval = absl::Microseconds(20),
          .needs_vote = true};
}

std::string GpuModel(c10::Device gpu) { return at::cuda::getDeviceProperties(gpu.index())->name; }

}  // namespace lockstep::collective
