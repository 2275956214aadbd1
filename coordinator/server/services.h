#pragma once

#include <memory>
#include <vector>

#include <grpcpp/impl/service_type.h>

#include "coordinator/server/event_loop.h"
#include "coordinator/server/rendezvous.h"

namespace lockstep::coordinator {

// Makes the gRPC services that proto/ defines. They only check calls and pass them on. The
// arguments must outlive the services.
std::vector<std::unique_ptr<grpc::Service>> MakeServices(EventLoop& event_loop,
                                                         Rendezvous& rendezvous,
                                                         Authorizer& authorizer);

// Returns the query behind JobService.GetStatus. The arguments must outlive the query.
EventLoop::Query StatusQuery(const EventLoop& event_loop, const v1::GetStatusRequest& request,
                             v1::GetStatusResponse& response);

}  // namespace lockstep::coordinator
