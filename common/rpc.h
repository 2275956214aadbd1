#pragma once

#include <memory>
#include <string>

#include <absl/status/status.h>
#include <grpcpp/channel.h>
#include <grpcpp/support/status.h>

#include "common/address.h"

namespace lockstep {

// Idle connections are pinged this often, so that both ends notice a dead one.
inline constexpr int kKeepaliveMs = 5000;
inline constexpr int kMaxMessageBytes = 64 << 20;

// A channel to the coordinator that reconnects within half a second of its return.
std::shared_ptr<grpc::Channel> OpenChannel(const Address& coordinator);

// The two libraries number their codes alike.
inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}
inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

}  // namespace lockstep
