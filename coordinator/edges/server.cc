#include "coordinator/edges/server.h"

#include <chrono>

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/rpc.h"
#include "common/status.h"
#include "coordinator/edges/services.h"

namespace lockstep::coordinator {
namespace {

class GrpcServer final : public Server {
 public:
  GrpcServer(Database database, const Options& options)
      : address_(options.listen),
        dispatcher_(std::move(database), rendezvous_, options.timeouts),
        services_(MakeServices(dispatcher_, rendezvous_)) {}

  absl::Status Open() {
    RETURN_IF_ERROR(dispatcher_.Load());
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address_.ToString(), grpc::InsecureServerCredentials(),
                             &address_.port);
    // By default a second coordinator could bind the same port and take half of the calls.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                               kKeepaliveMs / 2);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    for (const auto& service : services_) builder.RegisterService(service.get());
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError("cannot listen on " + address_.ToString());
    }
    return absl::OkStatus();
  }

  Address address() const override { return address_; }

  absl::Status Run() override {
    const absl::Status status = dispatcher_.Run();
    server_->Shutdown(std::chrono::system_clock::now());
    return status;
  }

  void Stop() override { dispatcher_.Stop(); }

 private:
  Address address_;
  Rendezvous rendezvous_;
  Dispatcher dispatcher_;
  std::vector<std::unique_ptr<grpc::Service>> services_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const Options& options) {
  ASSIGN_OR_RETURN(const bool loopback, IsLoopback(options.listen.host));
  if (!loopback && !options.insecure) {
    return BadInput("anyone who can reach ", options.listen.ToString(),
                    " could run commands on the workers; listen on 127.0.0.1, or pass --insecure "
                    "on a network that you trust");
  }
  // gRPC does not say why it cannot listen, so a plain socket tries first.
  Address probe = options.listen;
  RETURN_IF_ERROR(Listen(probe).status());
  ASSIGN_OR_RETURN(Database database, Database::Open(options.state_dir));
  auto server = std::make_unique<GrpcServer>(std::move(database), options);
  RETURN_IF_ERROR(server->Open());
  return server;
}

}  // namespace lockstep::coordinator
