#pragma once

#include <chrono>
#include <memory>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "worker/collective/backend.h"

// Adapts Lockstep's store and operations to c10d, PyTorch's distributed library, through which
// Lockstep reaches Gloo.
namespace lockstep::collective {

// A member can be slow for as long as its user's code is, and the coordinator ends the wait for a
// dead member. This timeout only bounds the wait when the coordinator is gone too.
inline constexpr std::chrono::hours kStepTimeout(24);

// `timeout` bounds each wait for a key, unless the caller gives another.
c10::intrusive_ptr<c10d::Store> AsC10dStore(std::shared_ptr<Store> store, absl::Duration timeout);

c10::intrusive_ptr<c10d::Work> StartOn(c10d::Backend& backend, Operation operation);

}  // namespace lockstep::collective
