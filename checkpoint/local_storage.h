#pragma once

#include "checkpoint/storage.h"

namespace lockstep::checkpoint {

// Returns the storage for paths in the file system, which may be a network mount. It has no state.
const Storage& GetLocalStorage();

}  // namespace lockstep::checkpoint
