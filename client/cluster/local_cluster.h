#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "common/net/address.h"
#include "common/os/process.h"

// The private cluster on which `lockstep run` trains.
namespace lockstep::client {

// Owns a real coordinator and a real worker, which run on loopback as children of the thread that
// calls Start(). The destructor stops them and removes the coordinator's state. It is not
// thread-safe.
class LocalCluster {
 public:
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Start(int slots, const std::string& device);
  ~LocalCluster();

  const Address& address() const { return address_; }
  const std::string& token() const { return token_; }
  // Returns an error if either program has ended.
  absl::Status CheckAlive();

 private:
  LocalCluster() = default;

  std::filesystem::path state_dir_;
  Address address_;
  std::string token_;
  std::optional<Process> coordinator_;
  std::optional<Process> worker_;
};

}  // namespace lockstep::client
