#pragma once

#include <optional>
#include <span>
#include <string>

#include <absl/status/statusor.h>

#include "common/os/files.h"
#include "worker/snapshots/messages.pb.h"

namespace lockstep::snapshots {

// A ScriptConnection is the worker's end of the socket to one process of a script. No method
// blocks. The class is not thread-safe.
class ScriptConnection {
 public:
  // A Request is a message, and the descriptor that came with it, if any.
  struct Request {
    ScriptRequest message;
    Descriptor file;
  };

  // Returns a socket that listens on `name` in Linux's abstract namespace.
  static absl::StatusOr<Descriptor> Listen(const std::string& name);
  // Returns the next connection from a process of this worker's own user, if one is waiting.
  static std::optional<ScriptConnection> Accept(const Descriptor& listener);

  // Returns nothing if no request is waiting. A request that cannot be read closes the connection.
  std::optional<Request> Receive();
  // Closes the connection if the process does not read.
  void Send(const ScriptResponse& response, std::span<const int> files = {});

  void Close() { socket_ = {}; }

  bool open() const { return socket_.valid(); }
  int fd() const { return socket_.get(); }

 private:
  explicit ScriptConnection(Descriptor socket) : socket_(std::move(socket)) {}

  Descriptor socket_;
};

}  // namespace lockstep::snapshots
