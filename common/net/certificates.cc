#include "common/net/certificates.h"

#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <memory>

#include <absl/log/check.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>

#include "common/base/status.h"
#include "common/base/text.h"

namespace lockstep {
namespace {

template <auto Free>
struct Freer {
  void operator()(auto* object) const { Free(object); }
};
template <typename T, auto Free>
using Owned = std::unique_ptr<T, Freer<Free>>;
using Extensions = std::vector<std::pair<int, std::string>>;

constexpr long kDaySeconds = 24L * 60 * 60;

struct Identity {
  Owned<EVP_PKEY, EVP_PKEY_free> key;
  Owned<X509, X509_free> certificate;
};

// Returns OpenSSL's latest error unless `done`.
absl::Status OpenSslStatus(bool done) {
  if (done) return absl::OkStatus();
  const char* reason = ERR_reason_error_string(ERR_get_error());
  return absl::InternalError(
      absl::StrCat("cannot make a certificate: ", reason == nullptr ? "OpenSSL failed" : reason));
}

// Makes a key and its certificate. Without an `authority`, the result is a self-signed authority.
// The key is random unless there is a `seed`.
absl::StatusOr<Identity> Issue(const std::string& name, const Identity* authority,
                               Extensions extensions, std::string_view seed = {}) {
  Identity made;
  made.key.reset(seed.empty()
                     ? EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256")
                     : EVP_PKEY_new_raw_private_key(
                           EVP_PKEY_ED25519, nullptr,
                           reinterpret_cast<const unsigned char*>(seed.data()), seed.size()));
  made.certificate.reset(X509_new());
  const Identity& issuer = authority == nullptr ? made : *authority;
  X509* certificate = made.certificate.get();
  const Owned<BIGNUM, BN_free> serial(BN_new());
  RETURN_IF_ERROR(OpenSslStatus(
      made.key && certificate != nullptr && serial &&
      BN_rand(serial.get(), 127, BN_RAND_TOP_ONE, BN_RAND_BOTTOM_ANY) == 1 &&
      BN_to_ASN1_INTEGER(serial.get(), X509_get_serialNumber(certificate)) != nullptr &&
      X509_set_version(certificate, X509_VERSION_3) == 1 &&
      // A node's clock may be behind.
      X509_gmtime_adj(X509_getm_notBefore(certificate), -kDaySeconds) != nullptr &&
      X509_gmtime_adj(X509_getm_notAfter(certificate), kDaySeconds * 365 * kCertificateYears) !=
          nullptr &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_UTF8,
                                 reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1,
                                 0) == 1 &&
      X509_set_issuer_name(certificate, X509_get_subject_name(issuer.certificate.get())) == 1 &&
      X509_set_pubkey(certificate, made.key.get()) == 1));

  extensions.insert(
      extensions.end(),
      {{NID_basic_constraints,
        authority == nullptr ? "critical,CA:TRUE,pathlen:0" : "critical,CA:FALSE"},
       {NID_key_usage, authority == nullptr ? "critical,keyCertSign" : "critical,digitalSignature"},
       {NID_subject_key_identifier, "hash"},
       {NID_authority_key_identifier, "keyid:always"}});
  X509V3_CTX context{};
  X509V3_set_ctx(&context, issuer.certificate.get(), certificate, nullptr, nullptr, 0);
  for (const auto& [kind, value] : extensions) {
    const Owned<X509_EXTENSION, X509_EXTENSION_free> extension(
        X509V3_EXT_conf_nid(nullptr, &context, kind, value.c_str()));
    RETURN_IF_ERROR(
        OpenSslStatus(extension && X509_add_ext(certificate, extension.get(), -1) == 1));
  }
  // Ed25519 has its own digest.
  const EVP_MD* digest = EVP_PKEY_is_a(issuer.key.get(), "ED25519") == 1 ? nullptr : EVP_sha256();
  RETURN_IF_ERROR(OpenSslStatus(X509_sign(certificate, issuer.key.get(), digest) > 0));
  return made;
}

absl::StatusOr<std::string> ToPem(absl::FunctionRef<int(BIO*)> write) {
  const Owned<BIO, BIO_free> memory(BIO_new(BIO_s_mem()));
  RETURN_IF_ERROR(OpenSslStatus(memory && write(memory.get()) == 1));
  std::string text(BIO_ctrl_pending(memory.get()), '\0');
  BIO_read(memory.get(), text.data(), static_cast<int>(text.size()));
  return text;
}

absl::StatusOr<TlsFiles> IssueFiles(const std::string& name, const Identity& authority,
                                    Extensions extensions) {
  ASSIGN_OR_RETURN(const Identity own,
                   Issue("Lockstep " + name, &authority, std::move(extensions)));
  TlsFiles files;
  ASSIGN_OR_RETURN(files.authority, ToPem([&](BIO* out) {
                     return PEM_write_bio_X509(out, authority.certificate.get());
                   }));
  ASSIGN_OR_RETURN(files.certificate,
                   ToPem([&](BIO* out) { return PEM_write_bio_X509(out, own.certificate.get()); }));
  ASSIGN_OR_RETURN(files.key, ToPem([&](BIO* out) {
                     return PEM_write_bio_PrivateKey(out, own.key.get(), nullptr, nullptr, 0,
                                                     nullptr, nullptr);
                   }));
  return files;
}

absl::StatusOr<std::string> SubjectAltName(const std::string& host) {
  if (in6_addr ignored{}; inet_pton(AF_INET, host.c_str(), &ignored) == 1 ||
                          inet_pton(AF_INET6, host.c_str(), &ignored) == 1)
    return "IP:" + host;
  if (!host.empty() && std::ranges::all_of(host, [](char c) {
        return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
      }))
    return "DNS:" + host;
  return BadInput("--host is '", Printable(host),
                  "', but must be a host name or an IP address, without a port");
}

absl::StatusOr<TlsFiles> IssueForHosts(const Identity& authority,
                                       const std::vector<std::string>& hosts) {
  std::vector<std::string> names;
  for (const std::string& host : hosts) {
    ASSIGN_OR_RETURN(names.emplace_back(), SubjectAltName(host));
  }
  return IssueFiles(
      "coordinator", authority,
      {{NID_ext_key_usage, "serverAuth"}, {NID_subject_alt_name, absl::StrJoin(names, ",")}});
}

absl::StatusOr<Identity> AuthorityFromSeed(std::string_view seed) {
  CHECK_EQ(seed.size(), kAuthoritySeedBytes);
  return Issue("Lockstep launch", nullptr, {}, seed);
}

}  // namespace

absl::StatusOr<std::string> DeriveAuthority(std::string_view seed) {
  ASSIGN_OR_RETURN(const Identity authority, AuthorityFromSeed(seed));
  return ToPem([&](BIO* out) { return PEM_write_bio_X509(out, authority.certificate.get()); });
}

absl::StatusOr<TlsFiles> IssueFromDerivedAuthority(std::string_view seed,
                                                   const std::vector<std::string>& hosts) {
  ASSIGN_OR_RETURN(const Identity authority, AuthorityFromSeed(seed));
  return IssueForHosts(authority, hosts);
}

absl::StatusOr<std::vector<TlsFiles>> MakeCertificates(const std::vector<std::string>& hosts,
                                                       const std::vector<std::string>& clients) {
  ASSIGN_OR_RETURN(const Identity authority, Issue("Lockstep authority", nullptr, {}));
  std::vector<TlsFiles> files;
  ASSIGN_OR_RETURN(files.emplace_back(), IssueForHosts(authority, hosts));
  for (const std::string& client : clients) {
    ASSIGN_OR_RETURN(files.emplace_back(),
                     IssueFiles(client, authority, {{NID_ext_key_usage, "clientAuth"}}));
  }
  return files;
}

}  // namespace lockstep
