#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "common/net/address.h"
#include "coordinator/server/authorizer.h"
#include "coordinator/server/event_loop.h"

namespace lockstep::coordinator {

// Serves the web page, /metrics and /healthz until it is destroyed. It changes nothing.
class Web {
 public:
  // Sets the port of `address` if that is 0. It uses TLS if `tls` has a key.
  static absl::StatusOr<std::unique_ptr<Web>> Start(Address& address, const TlsFiles& tls,
                                                    EventLoop& dispatcher, Authorizer& gate);
  virtual ~Web() = default;
};

}  // namespace lockstep::coordinator
