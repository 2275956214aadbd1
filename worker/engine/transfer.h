#pragma once

#include <cstdint>

#include <absl/status/statusor.h>

#include "worker/collective/group.h"
#include "worker/engine/state.h"

namespace lockstep::engine {

// What a member does with the state that is broadcast.
enum class TransferRole : uint8_t {
  kSend,
  // It has that state already, and only passes it on.
  kRelay,
  // It has no state worth keeping, so it needs no room for a second one. After an error its state
  // is garbage.
  kReceiveInPlace,
  // It keeps its own state until the new one is whole and checked, since it may turn out to be the
  // last holder.
  kReceiveStaged,
};

// Broadcasts the state of rank `source` in chunks on `device`, and checks it against a hash. All
// members must call it. Returns its size in bytes.
absl::StatusOr<int64_t> TransferState(State& state, TransferRole role, collective::Group& group,
                                      int source, c10::Device device);

}  // namespace lockstep::engine
