#pragma once

#include <filesystem>
#include <memory>

#include <absl/status/statusor.h>

#include "common/address.h"
#include "coordinator/decisions/node.h"

namespace lockstep::coordinator {

// A whole coordinator: its database, its decisions and its gRPC services.
class Server {
 public:
  struct Options {
    // Port 0 picks a free one.
    Address listen;
    std::filesystem::path state_dir;
    // Allows listening beyond loopback, where anyone who can connect can run commands.
    bool insecure = false;
    Timeouts timeouts;
  };

  // Calls are accepted from here on, and answered once Run() is called.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const Options& options);
  virtual ~Server() = default;

  virtual Address address() const = 0;
  // Serves until Stop() or a failure of the database. Must be called, and only once.
  virtual absl::Status Run() = 0;
  // Thread-safe.
  virtual void Stop() = 0;
};

}  // namespace lockstep::coordinator
