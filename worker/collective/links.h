#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "common/os/files.h"
#include "worker/collective/store.h"

namespace lockstep::collective {

// Finds out which members of a generation cannot reach each other, which a backend's own errors
// rarely say. Every member connects to every other, so run it after a failure, not for each
// generation. Not thread-safe.
class LinkCheck {
 public:
  // Returns the ranks that this member could not connect to. All members must call it, and it takes
  // a few seconds at most. The peers can connect to this member until the next call.
  absl::StatusOr<std::vector<int>> Run(Store& store, const Membership& self);

 private:
  Descriptor listener_;
};

}  // namespace lockstep::collective
