#include "common/os/packets.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <vector>

namespace lockstep {

absl::Status SendPacket(const Descriptor& socket, std::string_view bytes,
                        std::span<const int> files) {
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  std::vector<char> control(CMSG_SPACE(files.size_bytes()));
  if (!files.empty()) {
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    const cmsghdr header{CMSG_LEN(files.size_bytes()), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(control.data(), &header, sizeof(header));
    std::memcpy(&control[CMSG_LEN(0)], files.data(), files.size_bytes());
  }
  if (TEMP_FAILURE_RETRY(sendmsg(socket.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL)) >= 0)
    return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot send a message");
}

absl::StatusOr<Packet> ReceivePacket(const Descriptor& socket) {
  const ssize_t size = recv(socket.get(), nullptr, 0, MSG_DONTWAIT | MSG_PEEK | MSG_TRUNC);
  if (size < 0 && errno == EAGAIN) return absl::UnavailableError("no message is waiting");
  if (size <= 0) return absl::AbortedError("the connection has ended");
  Packet packet{.bytes = std::string(size, '\0')};
  iovec data{packet.bytes.data(), packet.bytes.size()};
  // The kernel closes any descriptors for which there is no room.
  alignas(cmsghdr) std::array<char, CMSG_LEN(sizeof(int))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  if (recvmsg(socket.get(), &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) != size)
    return absl::AbortedError("the connection has ended");
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message);
      header != nullptr && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == control.size()) {
    int file = -1;
    std::memcpy(&file, CMSG_DATA(header), sizeof(file));
    packet.file = Descriptor(file);
  }
  return packet;
}

}  // namespace lockstep
