#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>

#include "common/net/credentials.h"

// Keeps Lockstep's own tokens and keys out of the code that is shipped with a job.
namespace lockstep::client {

// Recognises the files that hold such secrets, wherever a user has put them. It is not thread-safe.
class SecretDetector {
 public:
  // `own` are the credentials that this command presents to the coordinator.
  explicit SecretDetector(const Credentials& own);

  // Returns whether `file` belongs to a folder of credentials or to a coordinator's state, or is a
  // copy of such a file. It remembers the tokens that it comes across.
  bool IsSecretFile(const std::filesystem::path& file);
  // Returns whether `contents` hold a token that has been seen so far, or the TLS key in use.
  bool ContainsSecret(std::string_view contents) const;

 private:
  bool HoldsTokens(const std::filesystem::path& file);

  std::set<std::string> known_;
};

}  // namespace lockstep::client
