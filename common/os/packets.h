#pragma once

#include <span>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "common/os/files.h"

// This file passes messages with file descriptors over a Unix socket of type SOCK_SEQPACKET.
// Neither function blocks.
namespace lockstep {

// A Packet is one message, and the one descriptor that may come with it.
struct Packet {
  std::string bytes;
  Descriptor file;
};

absl::Status SendPacket(const Descriptor& socket, std::string_view bytes,
                        std::span<const int> files = {});

// Returns Unavailable if no packet is waiting, and Aborted once the connection has ended.
absl::StatusOr<Packet> ReceivePacket(const Descriptor& socket);

}  // namespace lockstep
