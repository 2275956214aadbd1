#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/net/credentials.h"

namespace lockstep::client {

inline constexpr int kCertificateYears = 5;

// Makes an authority, and returns a server's files for `hosts` followed by those of each client.
// The authority's key is never stored, so nobody can add to the set.
absl::StatusOr<std::vector<TlsFiles>> MakeCertificates(const std::vector<std::string>& hosts,
                                                       const std::vector<std::string>& clients);

}  // namespace lockstep::client
