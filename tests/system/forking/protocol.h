// What the fork client and a fork server say to each other. README.md describes the two.
//
// The client sends one Request, with its standard streams and its current folder as descriptors.
// The server answers with two ints: the fork's pid at once, and its wait status when it has ended.

#pragma once

#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstddef>

namespace lockstep::forking {

// Holds the pid of the test run. Servers belong to one run, and end with it.
inline constexpr char kOwnerVariable[] = "FORK_SERVER_OWNER";

// A server starts with its listening socket as this descriptor.
inline constexpr int kListener = 3;

struct Request {
  cpu_set_t cores;
  int argument_count;
  // The arguments and then the environment, each ended by a zero byte. Only the used part is sent.
  std::array<char, size_t{1} << 17> strings;
};

// Standard input, output and error, and the current folder.
using Descriptors = std::array<int, 4>;

// The sendmsg() and recvmsg() form of a Request with its Descriptors.
struct Message {
  Message(Request& request, size_t size) : data{.iov_base = &request, .iov_len = size} {}
  Message(const Message&) = delete;
  Message& operator=(const Message&) = delete;

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Descriptors))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

// An abstract socket has no permissions, so both ends check who is at the other.
inline bool PeerIsSameUser(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

}  // namespace lockstep::forking
