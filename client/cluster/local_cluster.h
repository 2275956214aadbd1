#pragma once

#include <csignal>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "common/net/address.h"
#include "common/net/credentials.h"
#include "common/os/process.h"
#include "lockstep/v1/launch.pb.h"

// This machine's part of the private cluster on which `lockstep run` trains.
namespace lockstep::client {

// Owns a real worker, and a real coordinator unless another node has it. They run as children of
// the thread that starts them. The destructor stops them and removes the coordinator's state. It is
// not thread-safe.
class LocalCluster {
 public:
  struct WorkerOptions {
    Address coordinator;
    std::string name;
    int slots = 1;
    std::string device;
    // The default is the address that reaches the coordinator.
    std::string advertise;
    // The worker of a launch writes its trainers' lines to worker()->out(), as delimited
    // v1::LogLine messages.
    std::optional<v1::LaunchFile> launch;
  };

  // The coordinator will accept `credentials`, and the worker will present them.
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Create(Credentials credentials);
  ~LocalCluster();

  // Returns the address at which the coordinator listens. It uses TLS if `tls` has a key.
  absl::StatusOr<Address> StartCoordinator(const Address& listen, const TlsFiles& tls,
                                           std::optional<absl::Duration> heartbeat_timeout = {});
  absl::Status StartWorker(const WorkerOptions& options);
  void StopWorker() { Stop(worker_, SIGTERM); }

  // Returns null before the worker's start, and after StopWorker().
  Process* worker() { return worker_ ? &*worker_ : nullptr; }
  // Returns an error if either program has ended. While the job `is_stopping`, the worker may have
  // got the same SIGTERM, and is free to leave.
  absl::Status CheckAlive(bool is_stopping = false);

 private:
  explicit LocalCluster(Credentials credentials) : credentials_(std::move(credentials)) {}

  absl::StatusOr<Process> StartProgram(ProcessOptions options) const;
  // Returns a new credentials folder with these files.
  absl::StatusOr<std::filesystem::path> WriteTlsFiles(const std::string& name,
                                                      const TlsFiles& tls) const;
  void Stop(std::optional<Process>& process, int signal);

  const Credentials credentials_;
  std::filesystem::path folder_;
  std::optional<Process> coordinator_;
  std::optional<Process> worker_;
};

}  // namespace lockstep::client
