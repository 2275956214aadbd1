#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

namespace lockstep::daemon {

struct Options {
  std::string coordinator;
  // A folder; see common/net/credentials.h.
  std::string credentials;
  // Each NAME=VALUE.
  std::vector<std::string> labels;
  // Default: the host's name.
  std::string name;
  std::string device = "auto";
  // Default: one per GPU, or else one per usable core.
  std::optional<int> slots;
  // Default: the address from which the coordinator is reached.
  std::string advertise;
  // How long to try for the first contact. Later, the worker waits for as long as it takes.
  absl::Duration connect_timeout = absl::Seconds(30);
  // How long its trainers get to hand over after SIGTERM.
  absl::Duration grace = absl::Seconds(30);
  bool quiet = false;
  // Its trainers read its standard input.
  bool share_stdin = false;
};

// Serves until it has drained after SIGTERM or SIGINT. Call it before any thread is started.
absl::Status Run(const Options& options);

}  // namespace lockstep::daemon
