#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "common/address.h"
#include "coordinator/edges/dispatcher.h"
#include "coordinator/edges/gate.h"

namespace lockstep::coordinator {

// Serves the web page, /metrics and /healthz until it is destroyed. It changes nothing.
class Web {
 public:
  // Sets the port of `address` if that is 0. It uses TLS if `tls` has a key.
  static absl::StatusOr<std::unique_ptr<Web>> Start(Address& address, const TlsFiles& tls,
                                                    Dispatcher& dispatcher, Gate& gate);
  virtual ~Web() = default;
};

}  // namespace lockstep::coordinator
