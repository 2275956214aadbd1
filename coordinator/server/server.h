#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "common/net/address.h"
#include "coordinator/core/node.h"

namespace lockstep::coordinator {

// A whole coordinator: its database, its decisions its gRPC services and its web page.
class Server {
 public:
  struct Options {
    // Port 0 picks a free one.
    Address listen;
    std::filesystem::path state_dir;
    // Without it there is no web page.
    std::optional<Address> http;
    // The folder with the tokens, and for TLS the certificate. Without one, the tokens are made in
    // `state_dir`, and unless there is an `own_token`, the operator's is left in OwnTokenFile().
    std::string credentials;
    std::string own_token;
    bool mutual_tls = false;
    // Allows listening beyond loopback without TLS.
    bool insecure = false;
    Timeouts timeouts;
    // While the database holds more, finished jobs are forgotten.
    int64_t database_bytes = 10LL << 30U;
  };

  // Calls are accepted from here on, and answered once Run() is called.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const Options& options);
  virtual ~Server() = default;

  virtual Address address() const = 0;
  // Empty without a web page.
  virtual std::string url() const = 0;
  // Serves until Stop() or a failure of the database. Must be called, and only once.
  virtual absl::Status Run() = 0;
  // Thread-safe.
  virtual void Stop() = 0;
};

}  // namespace lockstep::coordinator
