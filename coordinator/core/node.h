#pragma once

#include <map>
#include <string>

#include <absl/time/time.h>

#include "common/base/ids.h"

namespace lockstep::coordinator {

// How long the coordinator waits for things.
struct Timeouts {
  // A node or trainer that is silent for this long is dropped.
  absl::Duration heartbeat = absl::Seconds(3);
  // How long the last holder may be silent before the job goes back to a checkpoint.
  absl::Duration holder_grace = absl::Seconds(10);
  // The least time that a trainer in a collective gets to obey a halt. A check of the links, which
  // cannot be interrupted, fits into it.
  absl::Duration halt = absl::Seconds(10);
  // How long a start waits for the rest of the placed trainers, once the state is restored.
  absl::Duration last_call = absl::Seconds(30);
  // How long a job keeps off a node on which its trainer could not work, the first time.
  absl::Duration shun = absl::Seconds(60);
  // How long most trainers must have an older exchange version before a job goes back to that.
  absl::Duration downgrade = absl::Seconds(60);
  // A silent node is forgotten after this long, with its trainers.
  absl::Duration forget = absl::Minutes(10);
  // A waiting job gains one level of priority in this time. See scheduler.h.
  absl::Duration aging = absl::Minutes(10);

  // A node's lease ends early enough for its processes to have stopped when the node is dropped.
  absl::Duration lease() const { return heartbeat * 5 / 6; }

  // Several heartbeats in a row can be late or lost without consequence.
  // With very many trainers it is fewer, as hearing them is most of the coordinator's work.
  int heartbeat_interval_ms(size_t trainers) const {
    return static_cast<int>(absl::ToInt64Milliseconds(heartbeat / (trainers > 1024 ? 3 : 6)));
  }
};

// A worker process, as the coordinator sees it.
struct Node {
  // Whether it may hold trainers.
  bool open() const { return !draining && !closed; }
  bool ready() const { return open() && connected && !lost; }

  std::string name;
  std::string device;
  std::map<std::string, std::string> labels;
  // 0 for a node that is known from the database and has not reattached yet.
  int slots = 0;
  // Its worker is about to exit; a user has drained it.
  bool draining = false;
  bool closed = false;
  bool connected = false;
  bool lost = false;
  absl::Time last_heard;
  // When it was first heard, or came back from being lost.
  absl::Time live_since;
};

using Nodes = std::map<WorkerId, Node>;

}  // namespace lockstep::coordinator
