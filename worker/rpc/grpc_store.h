#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include <grpcpp/channel.h>

#include "worker/collective/store.h"

namespace lockstep::engine {

// One generation's store on the coordinator.
std::shared_ptr<collective::Store> OpenGrpcStore(const std::shared_ptr<grpc::Channel>& channel,
                                                 const std::string& job, int64_t generation);

}  // namespace lockstep::engine
