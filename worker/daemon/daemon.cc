#include "worker/daemon/daemon.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <iostream>

#include <absl/time/clock.h>

#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/daemon/supervisor.h"

namespace lockstep::daemon {
namespace {

constexpr int kTickMs = 200;

std::string HostName() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 && name[0] != '\0' ? name.data() : "node";
}

class Daemon {
 public:
  Daemon(const Options& options, const Address& coordinator, const v1::AttachWorkerRequest& self,
         std::vector<Slot> slots, SignalReader& signals)
      : options_(options),
        coordinator_(coordinator),
        offer_(
            absl::StrCat(self.slots(), " ", self.device(), self.slots() == 1 ? " slot" : " slots")),
        signals_(signals),
        uplink_(coordinator, self),
        supervisor_(std::move(slots), uplink_) {}

  absl::Status Run() {
    const absl::Time give_up_at = absl::Now() + options_.connect_timeout;
    while (true) {
      AwaitAnything();
      const absl::Time now = absl::Now();
      const Uplink::News news = uplink_.TakeNews();
      RETURN_IF_ERROR(Follow(news));
      if (!ever_connected_ && now >= give_up_at) {
        return absl::UnavailableError(
            absl::StrCat("cannot reach the coordinator at ", coordinator_.ToString(),
                         "; start lockstep-coordinator, or correct --coordinator"));
      }
      HandleSignals(now);
      supervisor_.Service(now);
      if (!leave_by_) continue;
      if (supervisor_.idle() && (news.drain_heard || !connected_)) return absl::OkStatus();
      if (now >= *leave_by_) {
        if (supervisor_.idle()) return absl::OkStatus();
        return absl::DeadlineExceededError(
            "killing trainers that have not handed over; --grace sets how long they get");
      }
    }
  }

 private:
  void Say(const std::string& line) const {
    if (!options_.quiet) std::cout << line << '\n' << std::flush;
  }

  void AwaitAnything() {
    std::vector<pollfd> watched{{.fd = signals_.fd(), .events = POLLIN},
                                {.fd = uplink_.fd(), .events = POLLIN}};
    for (const int pipe : supervisor_.Pipes()) watched.push_back({.fd = pipe, .events = POLLIN});
    poll(watched.data(), watched.size(), kTickMs);
  }

  absl::Status Follow(const Uplink::News& news) {
    if (absl::IsFailedPrecondition(news.connection) || absl::IsInvalidArgument(news.connection)) {
      return news.connection;
    }
    if (news.orders) {
      if (!connected_) RETURN_IF_ERROR(OnConnected(news.orders->name()));
      supervisor_.Assign(*news.orders);
    }
    if (!news.connection.ok() &&
        (std::exchange(connected_, false) || !std::exchange(said_waiting_, true))) {
      said_waiting_ = true;
      Say(absl::StrCat("waiting for the coordinator at ", coordinator_.ToString()));
    }
    return absl::OkStatus();
  }

  absl::Status OnConnected(const std::string& name) {
    if (!ever_connected_) {
      // A host's name often resolves to loopback or to another network. The route to the
      // coordinator is one that is known to work.
      std::string address = options_.advertise;
      if (address.empty()) {
        ASSIGN_OR_RETURN(address, LocalAddressToward(coordinator_));
      }
      supervisor_.SetAddresses(coordinator_.ToString(), address);
    }
    connected_ = ever_connected_ = true;
    Say(absl::StrCat("connected to ", coordinator_.ToString(), " as ", name, " with ", offer_));
    return absl::OkStatus();
  }

  void HandleSignals(absl::Time now) {
    while (const std::optional<int> signal = signals_.Next()) {
      if (*signal == SIGCHLD) continue;
      if (!leave_by_) {
        leave_by_ = now + options_.grace;
        uplink_.Drain();
        supervisor_.Drain();
        Say("draining");
      } else if (*signal == SIGINT) {
        leave_by_ = now;  // A second Ctrl-C means at once.
      }
    }
  }

  const Options& options_;
  const Address coordinator_;
  const std::string offer_;
  SignalReader& signals_;
  Uplink uplink_;
  Supervisor supervisor_;
  bool connected_ = false;
  bool ever_connected_ = false;
  bool said_waiting_ = false;
  std::optional<absl::Time> leave_by_;
};

}  // namespace

absl::Status Run(const Options& options) {
  SignalReader signals({SIGCHLD, SIGINT, SIGTERM});
  (void)signal(SIGPIPE, SIG_IGN);  // Whoever reads this worker's output may leave before it does.
  ASSIGN_OR_RETURN(const Address coordinator, Address::Parse(options.coordinator));
  if (!options.advertise.empty()) {
    Address probe{.host = options.advertise};
    RETURN_IF_ERROR(
        WithContext(Listen(probe).status(), "--advertise must be an address of this machine"));
  }
  ASSIGN_OR_RETURN(const Devices devices, FindDevices(options.device));
  ASSIGN_OR_RETURN(std::vector<Slot> slots,
                   MakeSlots(devices, options.slots.value_or(devices.DefaultSlots())));

  v1::AttachWorkerRequest self;
  self.set_protocol_version(kProtocolVersion);
  self.set_worker(RandomToken());
  self.set_name(ValidUtf8(options.name.empty() ? HostName() : options.name));
  self.set_device(devices.gpus.empty() ? "cpu" : "cuda");
  self.set_slots(static_cast<int32_t>(slots.size()));
  return Daemon(options, coordinator, self, std::move(slots), signals).Run();
}

}  // namespace lockstep::daemon
