#pragma once

#include <memory>
#include <vector>

#include <grpcpp/impl/service_type.h>

#include "coordinator/edges/dispatcher.h"
#include "coordinator/edges/rendezvous.h"

namespace lockstep::coordinator {

// The services in proto/. They only translate; both arguments must outlive them.
std::vector<std::unique_ptr<grpc::Service>> MakeServices(Dispatcher& dispatcher,
                                                         Rendezvous& rendezvous);

}  // namespace lockstep::coordinator
