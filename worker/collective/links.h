#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "common/os/files.h"
#include "worker/collective/store.h"

namespace lockstep::collective {

// Finds out which members of a generation cannot reach each other. A backend's own errors rarely
// say. Every member dials every other, so this is for after a failure, not for each generation.
class LinkCheck {
 public:
  // The ranks that this member could not connect to. All members must call it, and it takes a few
  // seconds at most. The peers can dial this member until the next call.
  absl::StatusOr<std::vector<int>> Run(Store& store, const Membership& self);

 private:
  Descriptor listener_;
};

}  // namespace lockstep::collective
