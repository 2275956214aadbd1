#pragma once

#include <optional>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "client/job/job_file.h"
#include "common/net/address.h"
#include "lockstep/v1/launch.pb.h"

// Reads from torchrun's flags how the nodes of a launch find each other. launch.proto defines the
// terms.
namespace lockstep::client {

struct Rendezvous {
  // Returns nothing if the flags describe a job on this machine alone.
  static absl::StatusOr<std::optional<Rendezvous>> FromFlags(const NodeFlags& flags);

  // The host's coordinator listens here.
  Address endpoint;
  // This leaves `hosts` and `snapshots` unset.
  v1::LaunchNode node;
  // If the flags do not say whether this node hosts, the first one at the endpoint does.
  std::optional<bool> hosts;
  // A node gives up when the launch has lacked its host, or enough nodes, for this long.
  absl::Duration timeout = absl::Seconds(900);
  // Once it has the fewest nodes that it needs, the launch waits this long for more.
  absl::Duration last_call = absl::Seconds(5);
};

}  // namespace lockstep::client
