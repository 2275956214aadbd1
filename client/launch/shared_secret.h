#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/net/address.h"
#include "common/net/credentials.h"

// The nodes of a launch share one secret, from which each derives the same certificate authority
// and the same token. The secret itself never crosses the network.
namespace lockstep::client {

// Returns the secret in LOCKSTEP_TOKEN, or else the one in the user's file, or else nothing.
absl::StatusOr<std::optional<std::string>> FindSharedSecret();

class LaunchKeys {
 public:
  static absl::StatusOr<LaunchKeys> Derive(const std::string& secret);
  // Returns the keys of a launch at `endpoint`. Only one on loopback can do without a secret.
  static absl::StatusOr<LaunchKeys> For(const Address& endpoint,
                                        const std::optional<std::string>& shared_secret);
  // Returns the keys of --insecure: a token that everybody knows, and no TLS.
  static LaunchKeys Insecure();

  // Returns what a node connects to the coordinator with.
  const Credentials& credentials() const { return credentials_; }
  // Returns a new key for the coordinator, with a certificate that is valid for `hosts`.
  absl::StatusOr<TlsFiles> IssueForCoordinator(const std::vector<std::string>& hosts) const;

 private:
  Credentials credentials_;
  // This is empty without TLS.
  std::string authority_seed_;
};

}  // namespace lockstep::client
