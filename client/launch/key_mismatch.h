#pragma once

#include <optional>
#include <string>
#include <utility>

#include <absl/status/status.h>

#include "client/launch/shared_secret.h"
#include "common/net/address.h"

namespace lockstep::client {

// A KeyMismatch tells a host that is absent from one that can never admit this node, because the
// two have different secrets or only one of them has --insecure.
class KeyMismatch {
 public:
  // This node dials `coordinator` for what its user calls `endpoint`.
  KeyMismatch(Address coordinator, std::string endpoint, bool insecure)
      : coordinator_(std::move(coordinator)), endpoint_(std::move(endpoint)), insecure_(insecure) {}

  // Returns an error for the user if a mismatch is why `call` has failed. It may probe the host.
  absl::Status Check(const absl::Status& call);

 private:
  absl::StatusOr<bool> HostUsesTls();

  const Address coordinator_;
  const std::string endpoint_;
  const bool insecure_;
  // These keys fit no launch.
  std::optional<LaunchKeys> stranger_;
};

}  // namespace lockstep::client
