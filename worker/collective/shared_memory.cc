// The backend of CPU trainers. An all-reduce is summed within each host through shared memory, then
// between the host leaders by another backend, and then spread within each host. hosts.h defines
// these terms.

#include <algorithm>
#include <optional>
#include <utility>

#include <absl/log/absl_log.h>
#include <absl/synchronization/notification.h>

#include "worker/collective/backend.h"
#include "worker/collective/errors.h"
#include "worker/collective/host_sum.h"
#include "worker/collective/hosts.h"

namespace lockstep::collective {
namespace {

// While a host leader waits for the other hosts, it checks this often that its own host's members
// are alive.
constexpr absl::Duration kCheckInterval = absl::Milliseconds(2);

class SharedMemoryBackend final : public Backend {
 public:
  SharedMemoryBackend(const BackendKind& network, const std::string& folder,
                      const std::shared_ptr<Store>& store, const Membership& self) {
    Hosts hosts = OrThrow(Hosts::Find(*store, self, folder, HostMemory::BytesFor));
    everyone_ = network.connect(store, self);
    HostShare share = OrThrow(hosts.TakeShare(self.connect_timeout));
    if (share.size > 1) host_.emplace(std::move(share));

    const std::vector<int>& leaders = hosts.leaders();
    connection_ = {.shares_memory = leaders.size() == 1, .warning = hosts.warning()};
    ABSL_VLOG(1) << "rank " << self.rank << ": the group spans " << leaders.size() << " hosts, and "
                 << (host_ ? host_->size() : 1) << " members share this host's memory";
    const auto own = std::ranges::find(leaders, self.rank);
    if (own != leaders.end() && leaders.size() > 1 && std::ssize(leaders) < self.size) {
      leaders_ =
          network.connect(WithPrefix("lockstep/leaders/", store),
                          {static_cast<int>(own - leaders.begin()),
                           static_cast<int>(leaders.size()), self.address, self.connect_timeout});
    }
  }

  Poll Start(const Operation& operation, const std::function<void()>& wake) override {
    if (operation.kind == Operation::Kind::kSum && connection_.shares_memory) {
      SumOnHost(*host_, operation.sum);
    } else if (operation.kind != Operation::Kind::kAllReduce) {
      return everyone_->Start(operation, wake);
    } else if (!host_) {
      return (leaders_ != nullptr ? leaders_ : everyone_)->Start(operation, wake);
    } else {
      AllReduce(operation);
    }
    return [] { return true; };
  }

  void Abort() override {
    Interrupt();
    if (leaders_ != nullptr) leaders_->Abort();
    everyone_->Abort();
  }

  void Interrupt() override {
    if (host_) host_->Interrupt();
  }

  Connection connection() const override { return connection_; }

 private:
  // This blocks until the all-reduce is done, because a host's members must reach their barriers in
  // the same order.
  void AllReduce(const Operation& operation) {
    const Pieces whole{operation.output};
    SumOnHost(*host_, {{whole}, whole, Bracketing::InRankOrder(host_->size())});
    if (connection_.shares_memory) return;

    // The result is spread by a sum whose only term is the host leader's.
    Sum spread{.result = whole, .bracketing = {.terms_by_rank = std::vector(host_->size(), 0)}};
    spread.bracketing.terms_by_rank[0] = 1;
    if (leaders_ != nullptr) {
      const auto done = std::make_shared<absl::Notification>();
      const Poll poll = leaders_->Start(operation, [done] { done->Notify(); });
      while (!poll()) {
        host_->CheckMembers();
        done->WaitForNotificationWithTimeout(kCheckInterval);
      }
      spread.terms = {whole};
    }
    SumOnHost(*host_, spread);
  }

  Connection connection_;
  std::unique_ptr<Backend> everyone_;
  // The group of the host leaders. It is null unless this member leads one of several hosts, and
  // some host has several members.
  std::unique_ptr<Backend> leaders_;
  // This is absent if this member is a host of its own.
  std::optional<HostMemory> host_;
};

}  // namespace

BackendKind WithSharedMemory(BackendKind between_hosts, std::string folder) {
  BackendKind kind = between_hosts;
  kind.connect = [network = std::move(between_hosts), folder = std::move(folder)](
                     const std::shared_ptr<Store>& store, const Membership& self) {
    return std::make_unique<SharedMemoryBackend>(network, folder, store, self);
  };
  return kind;
}

}  // namespace lockstep::collective
