#include "worker/collective/hosts.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <map>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include "common/base/status.h"
#include "common/net/protocol.h"
#include "common/os/process.h"

namespace lockstep::collective {
namespace {

absl::Status Check(bool done) {
  return done ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot reach a peer on this host");
}

std::string NameOfHost(const std::string& address) {
  const absl::StatusOr<std::string> kernel = ReadFile("/proc/sys/kernel/random/boot_id");
  struct stat network{};
  struct stat users{};
  if (!kernel.ok() || stat("/proc/thread-self/ns/net", &network) != 0 ||
      stat("/proc/thread-self/ns/user", &users) != 0) {
    return RandomToken();
  }
  return absl::StrCat(*kernel, "/", network.st_ino, "/", users.st_ino, "/", geteuid(), "/",
                      address);
}

// Returns a Unix socket after `attach`, which is `bind` or `connect`, to an abstract name that no
// file system holds.
absl::StatusOr<Descriptor> OpenSocket(const std::string& token, decltype(&connect) attach) {
  sockaddr_un name{.sun_family = AF_UNIX};
  const size_t length = ("lockstep-" + token).copy(name.sun_path + 1, sizeof(name.sun_path) - 1);
  Descriptor opened(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  RETURN_IF_ERROR(
      Check(opened.valid() && attach(opened.get(), reinterpret_cast<const sockaddr*>(&name),
                                     offsetof(sockaddr_un, sun_path) + 1 + length) == 0));
  return opened;
}

// Anybody on the machine can connect to an abstract name, so the peer's user is checked.
bool IsOwnUser(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

// Returns an unnamed file. Its pages are reserved here, since finding none later would raise
// SIGBUS.
absl::StatusOr<Descriptor> ReserveMemory(const std::string& folder, size_t bytes) {
  Descriptor file(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (!file.valid() || TEMP_FAILURE_RETRY(fallocate(file.get(), 0, 0, bytes)) != 0) {
    return FileError(absl::StrCat("get ", bytes >> 10U, " KiB in"), folder);
  }
  return file;
}

// A message of one byte, with room for one descriptor.
struct DescriptorMessage {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
};

std::string HostKey(int rank) { return absl::StrCat("lockstep/host/", rank); }
std::string MemoryKey(int leader) { return absl::StrCat("lockstep/memory/", leader); }

}  // namespace

absl::StatusOr<Hosts> Hosts::Find(Store& store, const Membership& self, const std::string& folder,
                                  size_t (*bytes_for)(int)) {
  Hosts hosts;
  const std::string token = RandomToken();
  // Where a sandbox forbids such sockets, each member is a host of its own.
  std::string own_host = token;
  if (absl::StatusOr<Descriptor> listener = OpenSocket(token, bind);
      listener.ok() && listen(listener->get(), SOMAXCONN) == 0) {
    hosts.listener_ = *std::move(listener);
    own_host = NameOfHost(self.address);
  }
  RETURN_IF_ERROR(store.Set(HostKey(self.rank), absl::StrCat(token, " ", own_host)));

  std::vector<std::string> keys(self.size);
  for (int rank = 0; rank < self.size; ++rank) keys[rank] = HostKey(rank);
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, store.Get(keys, self.connect_timeout));
  std::vector<std::string> tokens;
  std::map<std::string, std::vector<int>> ranks_by_host;
  for (int rank = 0; const std::string& entry : entries) {
    const std::pair<std::string, std::string> fields =
        absl::StrSplit(entry, absl::MaxSplits(' ', 1));
    tokens.push_back(fields.first);
    ranks_by_host[fields.second].push_back(rank++);
  }

  const std::vector<int>& neighbours = ranks_by_host.at(own_host);
  if (neighbours.size() > 1 && neighbours[0] == self.rank) {
    absl::StatusOr<Descriptor> file = ReserveMemory(folder, bytes_for(std::ssize(neighbours)));
    if (file.ok()) {
      hosts.share_.file = *std::move(file);
    } else {
      hosts.warning_ = absl::StrCat(file.status().message(),
                                    ", so its trainers reduce over TCP, which is slower");
    }
    RETURN_IF_ERROR(store.Set(MemoryKey(self.rank), hosts.share_.file.valid() ? "yes" : "no"));
  }
  keys.clear();
  for (const auto& [host, ranks] : ranks_by_host) {
    if (ranks.size() > 1) keys.push_back(MemoryKey(ranks[0]));
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> answers, store.Get(keys, self.connect_timeout));
  for (size_t answer = 0; const auto& [host, ranks] : ranks_by_host) {
    const bool shares = ranks.size() > 1 && answers.at(answer++) == "yes";
    hosts.leaders_.insert(hosts.leaders_.end(), ranks.begin(),
                          shares ? ranks.begin() + 1 : ranks.end());
    if (!shares || host != own_host) continue;
    hosts.share_.rank = std::ranges::find(ranks, self.rank) - ranks.begin();
    hosts.share_.size = std::ssize(ranks);
    if (hosts.share_.rank > 0) {
      ASSIGN_OR_RETURN(hosts.share_.liveness_sockets.emplace_back(),
                       OpenSocket(tokens[ranks[0]], connect));
    }
  }
  std::ranges::sort(hosts.leaders_);
  return hosts;
}

absl::StatusOr<HostShare> Hosts::TakeShare(absl::Duration timeout) {
  RETURN_IF_ERROR(share_.rank == 0 ? SendToPeers() : Receive(timeout));
  return std::move(share_);
}

absl::Status Hosts::SendToPeers() {
  DescriptorMessage packet;
  cmsghdr& header = *CMSG_FIRSTHDR(&packet.message);
  header.cmsg_len = CMSG_LEN(sizeof(int));
  header.cmsg_level = SOL_SOCKET;
  header.cmsg_type = SCM_RIGHTS;
  const int file = share_.file.get();
  std::memcpy(CMSG_DATA(&header), &file, sizeof(file));
  while (std::ssize(share_.liveness_sockets) + 1 < share_.size) {
    Descriptor peer(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    RETURN_IF_ERROR(Check(peer.valid()));
    if (!IsOwnUser(peer)) continue;
    RETURN_IF_ERROR(Check(sendmsg(peer.get(), &packet.message, MSG_NOSIGNAL) == 1));
    share_.liveness_sockets.push_back(std::move(peer));
  }
  return absl::OkStatus();
}

absl::Status Hosts::Receive(absl::Duration timeout) {
  const Descriptor& leader = share_.liveness_sockets.at(0);
  DescriptorMessage packet;
  if (!IsOwnUser(leader) || !AwaitReadable(leader.get(), timeout) ||
      recvmsg(leader.get(), &packet.message, MSG_CMSG_CLOEXEC) != 1 ||
      CMSG_FIRSTHDR(&packet.message) == nullptr) {
    return absl::UnavailableError("a peer on this host did not hand over the shared memory");
  }
  int file = -1;
  std::memcpy(&file, CMSG_DATA(CMSG_FIRSTHDR(&packet.message)), sizeof(file));
  share_.file = Descriptor(file);
  return absl::OkStatus();
}

}  // namespace lockstep::collective
