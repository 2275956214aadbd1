#include "worker/collective/links.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include <absl/time/clock.h>

#include "common/base/status.h"
#include "common/net/address.h"

namespace lockstep::collective {
namespace {

// This is long enough for TCP to try a second time.
constexpr absl::Duration kLinkTimeout = absl::Milliseconds(2500);
// This stays well within the usual limit of 1024 descriptors.
constexpr int kDialsAtOnce = 256;

bool Connects(const absl::StatusOr<Descriptor>& socket, absl::Time deadline) {
  if (!socket.ok()) return false;
  pollfd entry{.fd = socket->get(), .events = POLLOUT};
  const timespec limit = absl::ToTimespec(std::max(deadline - absl::Now(), absl::ZeroDuration()));
  return TEMP_FAILURE_RETRY(ppoll(&entry, 1, &limit, nullptr)) > 0 && entry.revents == POLLOUT;
}

}  // namespace

absl::StatusOr<std::vector<int>> LinkCheck::Run(Store& store, const Membership& self) {
  // The kernel completes the peers' connections without an accept().
  Address address{.host = self.address};
  ASSIGN_OR_RETURN(listener_, Listen(address));
  std::vector<std::string> keys;
  keys.reserve(self.size);
  for (int rank = 0; rank < self.size; ++rank) keys.push_back(absl::StrCat("lockstep/link/", rank));
  RETURN_IF_ERROR(store.Set(keys[self.rank], address.ToString()));
  ASSIGN_OR_RETURN(const std::vector<std::string> addresses, store.Get(keys, kLinkTimeout));

  std::vector<int> unreachable;
  for (int first = 0; first < self.size; first += kDialsAtOnce) {
    std::map<int, absl::StatusOr<Descriptor>> dials;
    for (int rank = first; rank < std::min(self.size, first + kDialsAtOnce); ++rank) {
      ASSIGN_OR_RETURN(const Address peer, Address::Parse(addresses.at(rank)));
      if (rank != self.rank) dials[rank] = StartConnecting(peer);
    }
    const absl::Time deadline = absl::Now() + kLinkTimeout;
    for (const auto& [rank, socket] : dials) {
      if (!Connects(socket, deadline)) unreachable.push_back(rank);
    }
  }
  return unreachable;
}

}  // namespace lockstep::collective
