#pragma once

#include <cstdint>

#include <absl/status/statusor.h>

#include "worker/collective/group.h"
#include "worker/state/state.h"

namespace lockstep::engine {

// What a member does with the state that is sent.
enum class TransferRole : uint8_t {
  kSend,
  // It has that state already. Only Gloo has it pass the bytes on.
  kStandBy,
  // It has no state worth keeping, so it needs no room for a second one. After an error its state
  // is garbage.
  kReceiveInPlace,
  // It keeps its own state until the new one is whole and checked, since it may turn out to be the
  // last holder.
  kReceiveStaged,
};

// Sends the state of rank `source` to the members that receive it, from device to device, and
// checks it against a checksum. All members must call it. Returns the state's size in bytes.
absl::StatusOr<int64_t> TransferState(State& state, TransferRole role, collective::Group& group,
                                      int source);

}  // namespace lockstep::engine
