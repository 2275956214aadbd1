// The Gloo backend, through PyTorch's ProcessGroupGloo.

#include <sched.h>

#include <chrono>
#include <cstdlib>
#include <exception>

#include <ATen/ops/empty.h>
#include <absl/cleanup/cleanup.h>
#include <absl/log/absl_log.h>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "worker/collective/c10d.h"

namespace lockstep::collective {
namespace {

using Options = c10d::ProcessGroupGloo::Options;

void SetPolicy(int policy) {
  const sched_param parameters{};
  sched_setscheduler(0, policy, &parameters);  // On Linux, this affects only the calling thread.
}

c10::intrusive_ptr<Options> MakeOptions(const std::string& address,
                                        std::chrono::milliseconds timeout) {
  // A Gloo device's I/O thread spins while another thread holds a connection's lock. On a busy core
  // it would preempt that very thread, and then spin for a whole time slice. So the I/O thread is
  // made to inherit SCHED_BATCH, under which a waking thread preempts nobody.
  const bool ordinary = sched_getscheduler(0) == SCHED_OTHER;
  if (ordinary) SetPolicy(SCHED_BATCH);
  const absl::Cleanup restore = [&] {
    if (ordinary) SetPolicy(SCHED_OTHER);
  };
  const bool user_chose = std::getenv("GLOO_SOCKET_IFNAME") != nullptr;
  auto options = user_chose ? Options::create_default(timeout) : Options::create(timeout);
  if (!user_chose) {
    options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(address));
  }
  options->devices.resize(1);  // Abort() reaches only the first device.
  return options;
}

class GlooBackend final : public Backend {
 public:
  GlooBackend(std::shared_ptr<Store> store, const Membership& self) {
    const auto timeout = absl::ToChronoMilliseconds(self.connect_timeout);
    const auto options = MakeOptions(self.address, timeout);
    // If a peer dies after it has published its address, Gloo waits five times the timeout for it.
    // Nothing can end that wait, so the group's threads and descriptors stay for as long.
    group_ = c10::make_intrusive<c10d::ProcessGroupGloo>(
        AsC10dStore(std::move(store), self.connect_timeout), self.rank, self.size, options);
    // Some collectives take the group's timeout instead of their own.
    group_->setTimeout(kStepTimeout);
    ABSL_VLOG(1) << "rank " << self.rank << ": connected a group of " << self.size << " over Gloo";
  }

  Poll Start(const Operation& operation, const std::function<void()>& wake) override {
    const c10::intrusive_ptr<c10d::Work> work = StartOn(*group_, operation);
    const auto future = work->getFuture();
    future->addCallback([wake](c10::ivalue::Future& /*future*/) { wake(); });
    return [work, future] { return future->completed() && work->wait(); };
  }

  // Gloo's own abort does nothing. But a receive that times out fails all connections of its
  // context, and with them every pending collective. A closed connection throws before that can
  // happen, so each peer is tried.
  void Abort() override {
    constexpr int kUnusedTag = 0x7fff;
    std::vector<at::Tensor> scratch{at::empty({1})};
    for (int peer = 0; peer < group_->getSize(); ++peer) {
      if (peer == group_->getRank()) continue;
      try {
        group_->recv(scratch, peer, kUnusedTag)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
                                         // The failure is what closes the connections.
      }
    }
  }

 private:
  c10::intrusive_ptr<c10d::Backend> group_;
};

}  // namespace

BackendKind Gloo() {
  return {.connect = [](std::shared_ptr<Store> store, const Membership& self) {
    return std::make_unique<GlooBackend>(std::move(store), self);
  }};
}

}  // namespace lockstep::collective
