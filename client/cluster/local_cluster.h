#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "common/net/address.h"
#include "common/os/process.h"

namespace lockstep::client {

// A real coordinator and a real worker on loopback, as children of the calling thread. The
// destructor stops them and removes the coordinator's state.
class LocalCluster {
 public:
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Start(int slots, const std::string& device);
  ~LocalCluster();

  const Address& address() const { return address_; }
  const std::string& token() const { return token_; }
  // An error if either program has ended.
  absl::Status Check();

 private:
  LocalCluster() = default;

  std::filesystem::path state_dir_;
  Address address_;
  std::string token_;
  std::optional<Process> coordinator_;
  std::optional<Process> worker_;
};

}  // namespace lockstep::client
