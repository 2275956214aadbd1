#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "lockstep/v1/worker_service.pb.h"
#include "worker/snapshots/job_snapshots.h"
#include "worker/snapshots/peers.h"
#include "worker/snapshots/script_connection.h"

namespace lockstep::snapshots {

// The Keeper is the worker's whole part in snapshots. It takes shards from the scripts' processes,
// gives them back after a restart, and has a JobSnapshots for each job move them about.
// snapshot.proto describes the protocol. No method blocks. The class is not thread-safe.
class Keeper {
 public:
  static absl::StatusOr<std::unique_ptr<Keeper>> Create();

  // Returns the name of the abstract socket at which the scripts reach the keeper.
  const std::string& socket_name() const { return socket_name_; }
  // Sets the IP address at which other workers reach this one.
  void SetHost(std::string host) { host_ = std::move(host); }
  void Assign(const v1::AttachWorkerResponse& orders, absl::Time now);

  // Does whatever is due. Call it when one of Descriptors() is readable, and a few times a second.
  void Service(absl::Time now);
  std::vector<int> Descriptors() const;
  std::vector<v1::SnapshotReport> Reports() const;
  // Returns whether the worker's exit would lose a snapshot that is being handed over.
  bool needed() const;

 private:
  struct Job {
    explicit Job(const std::shared_ptr<const Descriptor>& wake) : snapshots(wake) {}

    JobSnapshots snapshots;
    // This is set while the newest orders leave the job out.
    std::optional<absl::Time> unused_since;
  };
  struct Script {
    ScriptConnection connection;
    v1::ScriptStatus status;
    bool started = false;
    // The process was last told this.
    v1::Invitation invitation;
  };

  Keeper() = default;
  Job& JobFor(const v1::SnapshotOrders& orders);
  void ServiceScript(Script& script);
  void Handle(Script& script, ScriptConnection::Request request);
  void SendOrders(Script& script, const v1::Assignment& assignment, const JobSnapshots& job);

  std::string socket_name_;
  Descriptor listener_;
  std::shared_ptr<const Descriptor> wake_;
  std::string host_;
  std::map<std::string, v1::Assignment> assignments_;
  std::map<std::string, Job> jobs_;
  std::list<Script> scripts_;
  // The server starts with the first orders, so that other workers open no port.
  absl::StatusOr<std::unique_ptr<PeerServer>> server_ = nullptr;
};

}  // namespace lockstep::snapshots
