#pragma once

#include <filesystem>
#include <string>

#include <absl/status/statusor.h>

#include "common/net/address.h"

// A credentials folder holds some of these files. The names of the last three are those of a
// Kubernetes TLS secret.
namespace lockstep {

// The one token that a program shows; and all that a coordinator accepts.
inline constexpr char kTokenFile[] = "token";
inline constexpr char kTokensFile[] = "tokens";
inline constexpr char kAuthorityFile[] = "ca.crt";
inline constexpr char kCertificateFile[] = "tls.crt";
inline constexpr char kKeyFile[] = "tls.key";

// The TLS files of a folder, as PEM. Each is empty if the folder lacks it.
struct TlsFiles {
  static absl::StatusOr<TlsFiles> Read(const std::filesystem::path& folder);
  absl::Status Write(const std::filesystem::path& folder) const;

  std::string authority;
  std::string certificate;
  std::string key;
};

// How a program proves itself to the coordinator, and knows the coordinator.
struct Credentials {
  // From `folder`, or if that is empty, what this user's coordinator at `address` has left for its
  // programs. LOCKSTEP_TOKEN overrides the token.
  static absl::StatusOr<Credentials> Find(const Address& address, const std::string& folder);

  // Reads the file anew, so that a token can be rotated under a running program.
  std::string Token() const;

  std::filesystem::path token_file;
  // For when that cannot be read.
  std::string token;
  // The connection uses TLS if it has an authority.
  TlsFiles tls;
};

// Where a coordinator without credentials of its own leaves a token for its user.
std::filesystem::path OwnTokenFile(const Address& coordinator);

// LOCKSTEP_TOKEN, or nothing.
absl::StatusOr<std::string> TokenFromEnvironment();

// Whether gRPC and HTTP can carry it as a token.
bool IsTokenText(std::string_view text);

// 256 bits from the kernel, in hexadecimal.
std::string MakeSecret();

}  // namespace lockstep
