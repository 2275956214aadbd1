#include "client/launch/meeting_point.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include "common/base/status.h"

namespace lockstep::client {
namespace {

bool IsIpAddress(const std::string& host) {
  in6_addr ignored{};
  return inet_pton(AF_INET, host.c_str(), &ignored) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &ignored) == 1;
}

bool IsOwnAddress(const std::string& host) {
  Address probe{.host = host};
  return Reserve(probe).ok();
}

// The lock is an abstract socket, which like the port belongs to the network namespace and ends
// with its process. The result is invalid if another process has the lock.
Descriptor LockPort(const Address& address) {
  Descriptor lock(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_un name{.sun_family = AF_UNIX};
  absl::StrCat("lockstep-host-", address.ToString())
      .copy(&name.sun_path[1], sizeof(name.sun_path) - 1);
  if (bind(lock.get(), reinterpret_cast<const sockaddr*>(&name), sizeof(name)) != 0) return {};
  return lock;
}

std::vector<std::string> NamesOfThisMachine(const std::string& endpoint) {
  std::vector<std::string> names = InterfaceAddresses();
  names.insert(names.end(), {endpoint, "localhost", "127.0.0.1", "::1"});
  const std::string own = HostName();
  const auto fits = [](char c) { return absl::ascii_isalnum(c) || c == '.' || c == '-'; };
  if (std::ranges::all_of(own, fits))
    names.insert(names.end(), {own, own.substr(0, own.find('.'))});
  return names;
}

}  // namespace

absl::StatusOr<MeetingPoint> MeetingPoint::Find(const Rendezvous& rendezvous, bool may_be_public) {
  const Address& endpoint = rendezvous.endpoint;
  ASSIGN_OR_RETURN(const bool loopback, IsLoopback(endpoint.host));
  const bool is_ip = IsIpAddress(endpoint.host);
  const bool stays_here = loopback && (is_ip || endpoint.host == "localhost" || !may_be_public);

  MeetingPoint point{.coordinator = endpoint};
  ASSIGN_OR_RETURN(point.own_address, LocalAddressToward(endpoint));
  const bool is_ipv6 = absl::StrContains(point.own_address, ':');
  if (!stays_here && IsLoopback(point.own_address).value_or(false)) {
    // Many systems resolve their own name to loopback, which is of no use to the other nodes.
    const std::vector<std::string> addresses = InterfaceAddresses();
    if (!addresses.empty()) point.own_address = addresses.front();
    point.is_address_a_guess = addresses.size() > 1;
  }

  point.is_own = IsOwnAddress(endpoint.host);
  if (!rendezvous.hosts.value_or(point.is_own)) return point;
  // A name may lead here through another interface, and a foreign address through a proxy.
  Address listen = endpoint;
  if (!stays_here && !(is_ip && point.is_own)) {
    listen.host = is_ipv6 ? "::" : "0.0.0.0";
    point.coordinator.host = is_ipv6 ? "::1" : "127.0.0.1";
  }
  point.host_lock = LockPort(listen);
  if (!point.host_lock.valid()) {
    if (!rendezvous.hosts) return point;
    return BadInput("another 'lockstep run' on this machine hosts a launch at port ", endpoint.port,
                    "; give each node its own --node-rank, and each launch its own port");
  }
  if (const absl::Status free = Listen(listen).status(); !free.ok())
    return BadInput(free.message(), "; give all nodes another port");
  point.listen = listen;
  point.host_names = NamesOfThisMachine(endpoint.host);
  return point;
}

}  // namespace lockstep::client
