#pragma once

#include <optional>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "client/job/job_file.h"
#include "common/net/address.h"
#include "lockstep/v1/launch.pb.h"

namespace lockstep::client {

// A Rendezvous is how torchrun's flags tell the nodes of a launch to find each other. launch.proto
// defines the terms.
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
  // A node is lost after this much silence. The default is the coordinator's own.
  std::optional<absl::Duration> heartbeat_timeout;
};

}  // namespace lockstep::client
