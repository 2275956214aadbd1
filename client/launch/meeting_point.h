#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "client/launch/rendezvous.h"
#include "common/net/address.h"

namespace lockstep::client {

// A MeetingPoint is what a launch's endpoint means on this machine.
struct MeetingPoint {
  // The endpoint's host must resolve. Without `may_be_public`, a name that resolves to loopback is
  // taken at its word. With it, the name may be one by which other machines know this one.
  static absl::StatusOr<MeetingPoint> Find(const Rendezvous& rendezvous, bool may_be_public);

  // The endpoint is an address of this machine.
  bool is_own = false;
  // This is present if this node hosts the coordinator.
  std::optional<Address> listen;
  // Other nodes may know the host by any of these names and addresses.
  std::vector<std::string> host_names;
  // This node reaches the coordinator here.
  Address coordinator;
  // Other nodes reach this one here.
  std::string own_address;
  // That address is merely the first of several that this machine has.
  bool is_address_a_guess = false;
  // While this is open, no other command on this machine hosts at the same port.
  Descriptor host_lock;
};

}  // namespace lockstep::client
