#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/net/credentials.h"

// This file makes TLS certificates: for a cluster, and for the workers that serve snapshots.
namespace lockstep {

inline constexpr int kCertificateYears = 5;

// Makes a certificate authority. Returns the coordinator's files, which are valid for `hosts`,
// followed by those of each client. The authority's key is never stored, so nobody can sign further
// certificates.
absl::StatusOr<std::vector<TlsFiles>> MakeCertificates(const std::vector<std::string>& hosts,
                                                       const std::vector<std::string>& clients);

}  // namespace lockstep
