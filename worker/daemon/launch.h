#pragma once

#include <filesystem>
#include <span>

#include "common/os/process.h"
#include "lockstep/v1/worker_service.pb.h"
#include "worker/daemon/slots.h"

namespace lockstep::daemon {

// Returns how to start a trainer on this node: its command, environment, cores and GPUs. The
// assignment must have a command, and its slots must be among `slots`.
ProcessOptions LaunchOptions(const v1::Assignment& assignment, std::span<const Slot> slots,
                             const std::filesystem::path& scratch);

}  // namespace lockstep::daemon
