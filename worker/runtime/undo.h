#pragma once

#include <functional>

namespace lockstep::engine {

// Takes back a change to a setting. The caller holds it in an absl::Cleanup.
using Undo = std::function<void()>;

}  // namespace lockstep::engine
