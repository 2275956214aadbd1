#pragma once

#include <string>
#include <string_view>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "common/os/files.h"

namespace lockstep {

// A host and a TCP port.
struct Address {
  // Takes "host:port" and "[ipv6]:port".
  static absl::StatusOr<Address> Parse(std::string_view text);
  std::string ToString() const;

  std::string host;
  int port = 0;
};

// This machine's.
std::string HostName();

// Whether every address that `host` resolves to is a loopback address.
absl::StatusOr<bool> IsLoopback(const std::string& host);

// The IP address from which this machine reaches `peer`. Sends nothing.
absl::StatusOr<std::string> LocalAddressToward(const Address& peer);

// Keeps the kernel from giving out the port of `address`, which is set if it was 0. A server that
// asks for it by number still gets it, and from then on this fails.
absl::StatusOr<Descriptor> Reserve(Address& address);

// A non-blocking socket that listens on `address`, whose port is set if it was 0.
absl::StatusOr<Descriptor> Listen(Address& address);

// A non-blocking socket that has begun to connect to `address`. It becomes writable when it has.
absl::StatusOr<Descriptor> StartConnecting(const Address& address);
// Opens a connection and closes it again.
absl::Status Dial(const Address& address, absl::Duration timeout);

}  // namespace lockstep
