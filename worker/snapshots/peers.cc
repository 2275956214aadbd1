#include "worker/snapshots/peers.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <chrono>
#include <optional>

#include <absl/algorithm/container.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>

#include "common/base/status.h"
#include "common/net/certificates.h"
#include "common/net/rpc.h"

namespace lockstep::snapshots {
namespace {

// Every worker's certificate has this name. What tells them apart is who signed them.
constexpr char kPeerName[] = "lockstep-worker";
constexpr size_t kPieceBytes = 1U << 20U;

absl::Status SendBundle(const Bundle& bundle, const v1::FetchShardsRequest& request,
                        grpc::ServerWriter<v1::FetchShardsResponse>& writer) {
  const absl::Status gone = absl::CancelledError("the caller has gone");
  for (const auto& [name, part] : bundle.parts) {
    if (absl::c_linear_search(request.known_parts(), name)) continue;
    ASSIGN_OR_RETURN(const MappedFile contents, part->Map());
    v1::FetchShardsResponse response;
    response.set_part(name);
    response.set_part_bytes(contents.bytes().size());
    for (size_t offset = 0; offset < contents.bytes().size(); offset += kPieceBytes) {
      response.set_data(contents.bytes().substr(offset, kPieceBytes));
      if (!writer.Write(response)) return gone;
      response.clear_part();
    }
  }
  for (const v1::Shard& shard : bundle.shards) {
    v1::FetchShardsResponse response;
    *response.mutable_shard() = shard;
    if (!writer.Write(response)) return gone;
  }
  return absl::OkStatus();
}

absl::Status ReceiveBundle(grpc::ClientReader<v1::FetchShardsResponse>& reader, int64_t snapshot,
                           Shelf& shelf) {
  std::optional<Part> part;
  std::string name;
  uint64_t missing = 0;
  for (v1::FetchShardsResponse response; reader.Read(&response);) {
    if (response.shard().snapshot().id() == snapshot) {
      shelf.AddShard(response.shard());
      continue;
    }
    if (IsPartName(response.part())) {
      name = response.part();
      missing = response.part_bytes();
      ASSIGN_OR_RETURN(part, Part::Create(missing, shelf.TakeSpare(name)));
    }
    if (!part || response.data().size() > missing)
      return absl::InternalError("the other worker has sent what was not asked for");
    RETURN_IF_ERROR(part->Append(response.data()));
    missing -= response.data().size();
    if (missing > 0) continue;
    shelf.AddPart(snapshot, name, *std::move(part));
    part.reset();
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<PeerServer>> PeerServer::Start(const std::string& host) {
  ASSIGN_OR_RETURN(const std::vector<TlsFiles> files, MakeCertificates({kPeerName}, {}));
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs.push_back({files[0].key, files[0].certificate});
  std::unique_ptr<PeerServer> server(new PeerServer());
  Address address{host, 0};
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address.ToString(), grpc::SslServerCredentials(tls), &address.port);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.RegisterService(server.get());
  server->server_ = builder.BuildAndStart();
  if (server->server_ == nullptr) return absl::UnavailableError("cannot listen on " + host);
  server->peer_.set_address(address.ToString());
  server->peer_.set_authority(files[0].authority);
  return server;
}

PeerServer::~PeerServer() {
  if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
}

void PeerServer::Offer(const std::string& job, const std::string& token,
                       std::weak_ptr<const Shelf> shelf) {
  const absl::MutexLock lock(mutex_);
  std::erase_if(jobs_, [](const auto& entry) { return entry.second.shelf.expired(); });
  jobs_[job] = {token, std::move(shelf)};
}

absl::StatusOr<Bundle> PeerServer::Find(const v1::FetchShardsRequest& request) {
  const absl::MutexLock lock(mutex_);
  const auto job = jobs_.find(request.job());
  const std::string& token = request.token();
  if (job == jobs_.end() || token.empty() || token.size() != job->second.token.size() ||
      CRYPTO_memcmp(token.data(), job->second.token.data(), token.size()) != 0) {
    return absl::UnauthenticatedError("the token is not that of a job on this worker");
  }
  const std::shared_ptr<const Shelf> shelf = job->second.shelf.lock();
  if (shelf == nullptr) return absl::NotFoundError("the job's snapshots are gone");
  return shelf->Get(request.shards());
}

grpc::Status PeerServer::FetchShards(grpc::ServerContext* /*context*/,
                                     const v1::FetchShardsRequest* request,
                                     grpc::ServerWriter<v1::FetchShardsResponse>* writer) {
  const absl::StatusOr<Bundle> bundle = Find(*request);
  return ToGrpc(bundle.ok() ? SendBundle(*bundle, *request, *writer) : bundle.status());
}

std::shared_ptr<grpc::Channel> OpenPeerChannel(const v1::SnapshotPeer& peer) {
  grpc::ChannelArguments arguments;
  arguments.SetSslTargetNameOverride(kPeerName);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 2000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 5 * kKeepaliveMs);
  return grpc::CreateCustomChannel("dns:///" + peer.address(),
                                   grpc::SslCredentials({.pem_root_certs = peer.authority()}),
                                   arguments);
}

absl::Status FetchFromPeer(const std::shared_ptr<grpc::Channel>& channel,
                           grpc::ClientContext& context, v1::FetchShardsRequest request,
                           Shelf& shelf) {
  const int64_t snapshot = request.shards().snapshot().id();
  for (std::string& name : shelf.PartNames(snapshot)) request.add_known_parts(std::move(name));
  const auto reader = v1::SnapshotService::Stub(channel).FetchShards(&context, request);
  absl::Status status = ReceiveBundle(*reader, snapshot, shelf);
  if (!status.ok()) context.TryCancel();
  status.Update(FromGrpc(reader->Finish()));
  return status;
}

}  // namespace lockstep::snapshots
