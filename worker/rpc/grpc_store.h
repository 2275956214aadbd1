#pragma once

#include <cstdint>
#include <memory>

#include <grpcpp/channel.h>

#include "common/base/ids.h"
#include "worker/collective/store.h"

namespace lockstep::engine {

// Returns one generation's key-value store, which lives on the coordinator.
std::shared_ptr<collective::Store> OpenGrpcStore(const std::shared_ptr<grpc::Channel>& channel,
                                                 const JobId& job, int64_t generation);

}  // namespace lockstep::engine
