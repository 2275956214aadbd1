#include "client/launch/shared_secret.h"

#include <openssl/evp.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>

#include "common/base/status.h"
#include "common/net/certificates.h"
#include "common/net/protocol.h"
#include "common/net/tokens.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

// `submit` never ships a file of random digits whose name ends in "token".
constexpr char kSecretFile[] = "launch.token";

fs::path SharedSecretFile() {
  const char* config = std::getenv("XDG_CONFIG_HOME");
  return (config != nullptr && *config != '\0' ? config : HomeFolder() / ".config") / "lockstep" /
         kSecretFile;
}

absl::Status CheckSecret(const std::string& secret, const std::string& source) {
  if (secret.size() >= kShortestToken && IsTokenText(secret)) return absl::OkStatus();
  return BadInput("the secret in ", source, " must have at least ", kShortestToken,
                  " characters, in ASCII without spaces; 'openssl rand -hex 32' makes one");
}

absl::StatusOr<std::string> ReadSecretFile(const fs::path& file) {
  ASSIGN_OR_RETURN(std::string secret, ReadFile(file, kMaxSettingsBytes));
  if (struct stat info{}; stat(file.c_str(), &info) != 0 || (info.st_mode & 077U) != 0) {
    return BadInput("other users have access to the secret in ", file.string(),
                    "; replace it, and run 'chmod 600' on the file");
  }
  absl::StripAsciiWhitespace(&secret);
  RETURN_IF_ERROR(CheckSecret(secret, file));
  return secret;
}

absl::Status MissingSecret(const Address& endpoint) {
  const fs::path file = SharedSecretFile();
  return BadInput("the nodes need a shared secret to meet at ", endpoint.ToString(), "; set ",
                  kTokenVariable,
                  " on each node to the same output of 'openssl rand -hex 32', or in a home folder "
                  "that they share run '(umask 077; mkdir -p ",
                  file.parent_path().string(), "; openssl rand -hex 32 >", file.string(),
                  ")', or pass --insecure on a network that you trust");
}

// Returns a secret that this user's commands on this machine share, and makes it on first use.
absl::StatusOr<std::string> MachineSecret() {
  // The name includes the host, because several machines may share the home folder.
  const fs::path file = StateFolder() / absl::StrCat(HostName(), ".", kSecretFile);
  const auto make = [&]() -> absl::Status {
    RETURN_IF_ERROR(CreateFolders(file.parent_path()));
    // Of several commands that start at once, only the first can link its secret into place.
    const fs::path own = absl::StrCat(file.string(), ".", RandomToken());
    RETURN_IF_ERROR(WritePrivateFile(own, MakeSecret() + "\n"));
    const bool linked = link(own.c_str(), file.c_str()) == 0 || errno == EEXIST;
    const absl::Status status = linked ? absl::OkStatus() : FileError("create", file);
    unlink(own.c_str());
    return status;
  };
  if (std::error_code ignored; !fs::exists(file, ignored)) {
    if (const absl::Status made = make(); !made.ok())
      return BadInput(made.message(), "; give the nodes a secret in ", kTokenVariable, " instead");
  }
  return ReadSecretFile(file);
}

}  // namespace

absl::StatusOr<std::optional<std::string>> FindSharedSecret() {
  ASSIGN_OR_RETURN(std::string secret, TokenFromEnvironment());
  if (!secret.empty()) {
    RETURN_IF_ERROR(CheckSecret(secret, kTokenVariable));
    return secret;
  }
  if (std::error_code ignored; !fs::exists(SharedSecretFile(), ignored)) return std::nullopt;
  return ReadSecretFile(SharedSecretFile());
}

absl::StatusOr<LaunchKeys> LaunchKeys::For(const Address& endpoint,
                                           const std::optional<std::string>& shared_secret) {
  if (shared_secret) return Derive(*shared_secret);
  if (!IsLoopback(endpoint.host).value_or(false)) return MissingSecret(endpoint);
  ASSIGN_OR_RETURN(const std::string secret, MachineSecret());
  return Derive(secret);
}

absl::StatusOr<LaunchKeys> LaunchKeys::Derive(const std::string& secret) {
  // Whoever connects sees a certificate, and can test guesses of the secret against it. scrypt
  // makes each guess cost 16 MiB and some tens of milliseconds.
  constexpr std::string_view kSalt = "lockstep launch 1";
  constexpr uint64_t kCost = 1U << 14U;
  constexpr uint64_t kBlockSize = 8;
  std::array<char, 2 * kAuthoritySeedBytes> bytes{};
  if (EVP_PBE_scrypt(secret.data(), secret.size(),
                     reinterpret_cast<const unsigned char*>(kSalt.data()), kSalt.size(), kCost,
                     kBlockSize, /*p=*/1, /*maxmem=*/0,
                     reinterpret_cast<unsigned char*>(bytes.data()), bytes.size()) != 1) {
    return absl::InternalError("OpenSSL cannot derive keys from the secret with scrypt");
  }
  LaunchKeys keys;
  keys.authority_seed_.assign(bytes.data(), kAuthoritySeedBytes);
  keys.credentials_.token =
      absl::BytesToHexString({bytes.data() + kAuthoritySeedBytes, kAuthoritySeedBytes});
  ASSIGN_OR_RETURN(keys.credentials_.tls.authority, DeriveAuthority(keys.authority_seed_));
  return keys;
}

LaunchKeys LaunchKeys::Insecure() {
  LaunchKeys keys;
  keys.credentials_.token = "lockstep-insecure-launch";
  return keys;
}

absl::StatusOr<TlsFiles> LaunchKeys::IssueForCoordinator(
    const std::vector<std::string>& hosts) const {
  if (authority_seed_.empty()) return TlsFiles();
  return IssueFromDerivedAuthority(authority_seed_, hosts);
}

}  // namespace lockstep::client
