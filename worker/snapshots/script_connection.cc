#include "worker/snapshots/script_connection.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>

#include <absl/log/check.h>
#include <google/protobuf/util/json_util.h>

#include "common/os/packets.h"

namespace lockstep::snapshots {

absl::StatusOr<Descriptor> ScriptConnection::Listen(const std::string& name) {
  Descriptor listener(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  if (!listener.valid() ||
      bind(listener.get(), reinterpret_cast<const sockaddr*>(&address),
           offsetof(sockaddr_un, sun_path) + 1 + length) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return absl::ErrnoToStatus(errno, "cannot open the socket for snapshots");
  }
  return listener;
}

std::optional<ScriptConnection> ScriptConnection::Accept(const Descriptor& listener) {
  while (true) {
    Descriptor socket(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket.valid()) return std::nullopt;
    // An abstract socket has no permissions.
    ucred peer{};
    socklen_t size = sizeof(peer);
    if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
        peer.uid == geteuid()) {
      return ScriptConnection(std::move(socket));
    }
  }
}

std::optional<ScriptConnection::Request> ScriptConnection::Receive() {
  if (!open()) return std::nullopt;
  absl::StatusOr<Packet> packet = ReceivePacket(socket_);
  if (absl::IsUnavailable(packet.status())) return std::nullopt;
  Request request;
  // The script may have imported a later release of the package.
  if (packet.ok() && google::protobuf::util::JsonStringToMessage(packet->bytes, &request.message,
                                                                 {.ignore_unknown_fields = true})
                         .ok()) {
    request.file = std::move(packet->file);
    return request;
  }
  socket_ = {};
  return std::nullopt;
}

void ScriptConnection::Send(const ScriptResponse& response, std::span<const int> files) {
  std::string text;
  CHECK_OK(google::protobuf::util::MessageToJsonString(
      response, &text,
      {.always_print_fields_with_no_presence = true, .preserve_proto_field_names = true}));
  if (open() && !SendPacket(socket_, text, files).ok()) socket_ = {};
}

}  // namespace lockstep::snapshots
