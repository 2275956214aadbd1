#pragma once

#include <cstdint>

#include <absl/status/statusor.h>

#include "worker/collective/group.h"
#include "worker/protocol/trainer_protocol.h"
#include "worker/state/state.h"

namespace lockstep::engine {

// Sends the state of rank `source` to the members that receive it, from device to device, and
// checks it against a checksum. All members must call it. Returns the state's size in bytes.
absl::StatusOr<int64_t> TransferState(State& state, TransferRole role, collective::Group& group,
                                      int source);

}  // namespace lockstep::engine
