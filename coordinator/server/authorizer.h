#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <grpcpp/security/server_credentials.h>

#include "common/net/credentials.h"
#include "common/net/tokens.h"

namespace lockstep::coordinator {

// Decides who may do what. No error quotes a token. Thread-safe.
class Authorizer {
 public:
  struct Caller {
    Role role;
    // A trainer's.
    std::string job;
  };

  // `tokens_file` is read again whenever it may have changed. `own_token`, if any, is an operator's
  // too. Trainers' tokens are derived from `secret`.
  static absl::StatusOr<std::unique_ptr<Authorizer>> Open(std::filesystem::path tokens_file,
                                                          std::string own_token,
                                                          std::string secret);

  // Unauthenticated unless the token is known.
  absl::StatusOr<Caller> Identify(std::string_view token);
  // Whether the token is good for `method`, as in "/lockstep.v1.JobService/GetStatus".
  absl::Status Admit(std::string_view token, std::string_view method);
  // Whether it is good for speaking as a trainer of `job`.
  absl::Status AdmitFor(std::string_view token, std::string_view job);

  std::string TrainerToken(std::string_view job) const;

  // For a gRPC port that checks each call before its message is read. The gate must outlive it.
  // It uses TLS if `tls` has a key.
  std::shared_ptr<grpc::ServerCredentials> Guard(const TlsFiles& tls, bool mutual);

 private:
  Authorizer(std::filesystem::path tokens_file, std::string own_token, std::string secret);

  std::string Sign(std::string_view text) const;
  absl::Status Reload() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::filesystem::path tokens_file_;
  const std::string own_token_;
  const std::string secret_;
  absl::Mutex mutex_;
  // By a keyed hash of the token, so that the time of a search gives nothing away.
  std::map<std::string, Role> roles_ ABSL_GUARDED_BY(mutex_);
  // The file's identity, size and time when it was read.
  std::string version_ ABSL_GUARDED_BY(mutex_);
  absl::Time read_at_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_read_ ABSL_GUARDED_BY(mutex_);
};

// The token in the value of an "authorization" header, or nothing.
std::string BearerToken(std::string_view authorization);

}  // namespace lockstep::coordinator
