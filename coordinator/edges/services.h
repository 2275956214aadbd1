#pragma once

#include <memory>
#include <vector>

#include <grpcpp/impl/service_type.h>

#include "coordinator/edges/dispatcher.h"
#include "coordinator/edges/rendezvous.h"

namespace lockstep::coordinator {

// The services in proto/. They only translate; the arguments must outlive them.
std::vector<std::unique_ptr<grpc::Service>> MakeServices(Dispatcher& dispatcher,
                                                         Rendezvous& rendezvous, Gate& gate);

// JobService.GetStatus. The arguments must outlive the query.
Dispatcher::Query StatusQuery(const Dispatcher& dispatcher, const v1::GetStatusRequest& request,
                              v1::GetStatusResponse& response);

}  // namespace lockstep::coordinator
