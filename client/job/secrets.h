#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>

#include "common/net/credentials.h"

namespace lockstep::client {

// Recognises the files with Lockstep's own tokens and keys, wherever a user has put them.
class Secrets {
 public:
  // `own` are the credentials that this command shows.
  explicit Secrets(const Credentials& own);

  // Whether `file` belongs to a folder of credentials or to a coordinator's state, or is a copy of
  // such a file. It remembers the tokens that it comes across.
  bool IsSecretFile(const std::filesystem::path& file);
  // Whether `contents` hold a token that is known by now, or the key in use.
  bool AppearIn(std::string_view contents) const;

 private:
  bool HoldsTokens(const std::filesystem::path& file);

  std::set<std::string> known_;
};

}  // namespace lockstep::client
