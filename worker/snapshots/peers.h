#pragma once

#include <map>
#include <memory>
#include <string>

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <grpcpp/client_context.h>
#include <grpcpp/server.h>

#include "lockstep/v1/snapshot_service.grpc.pb.h"
#include "worker/snapshots/shelf.h"

// This file has both ends of v1::SnapshotService.
namespace lockstep::snapshots {

// Serves the shards on this worker's shelves to the workers that have the job's token. The class is
// thread-safe, and owns gRPC's threads.
class PeerServer final : private v1::SnapshotService::Service {
 public:
  // Listens on a free port of `host`.
  static absl::StatusOr<std::unique_ptr<PeerServer>> Start(const std::string& host);
  ~PeerServer() override;

  const v1::SnapshotPeer& peer() const { return peer_; }
  void Offer(const std::string& job, const std::string& token, std::weak_ptr<const Shelf> shelf);

 private:
  struct Offered {
    std::string token;
    std::weak_ptr<const Shelf> shelf;
  };

  PeerServer() = default;
  grpc::Status FetchShards(grpc::ServerContext* context, const v1::FetchShardsRequest* request,
                           grpc::ServerWriter<v1::FetchShardsResponse>* writer) override;
  absl::StatusOr<Bundle> Find(const v1::FetchShardsRequest& request);

  absl::Mutex mutex_;
  std::map<std::string, Offered> jobs_ ABSL_GUARDED_BY(mutex_);
  v1::SnapshotPeer peer_;
  std::unique_ptr<grpc::Server> server_;
};

// Returns a channel that talks to no other than `peer`.
std::shared_ptr<grpc::Channel> OpenPeerChannel(const v1::SnapshotPeer& peer);

// Puts the shards of `request` on `shelf`, without fetching the parts that are there already. It
// blocks until then, or until `context` is cancelled.
absl::Status FetchFromPeer(const std::shared_ptr<grpc::Channel>& channel,
                           grpc::ClientContext& context, v1::FetchShardsRequest request,
                           Shelf& shelf);

}  // namespace lockstep::snapshots
