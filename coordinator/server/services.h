#pragma once

#include <memory>
#include <vector>

#include <grpcpp/impl/service_type.h>

#include "coordinator/server/event_loop.h"
#include "coordinator/server/rendezvous.h"

namespace lockstep::coordinator {

// The services in proto/. They only translate; the arguments must outlive them.
std::vector<std::unique_ptr<grpc::Service>> MakeServices(EventLoop& dispatcher,
                                                         Rendezvous& rendezvous, Authorizer& gate);

// JobService.GetStatus. The arguments must outlive the query.
EventLoop::Query StatusQuery(const EventLoop& dispatcher, const v1::GetStatusRequest& request,
                             v1::GetStatusResponse& response);

}  // namespace lockstep::coordinator
