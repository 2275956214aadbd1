#pragma once

#include <memory>

#include "worker/rpc/coordinator_client.h"

namespace lockstep::engine {

// Connects this process to its job's coordinator, or fails the job. Without a worker, the process
// is the only trainer of a job of its own. With one, it exits when the coordinator dismisses it.
std::unique_ptr<CoordinatorClient> ConnectProcess(const v1::Definition& definition,
                                                  const Program& program);

}  // namespace lockstep::engine
