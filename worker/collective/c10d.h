#pragma once

#include <chrono>
#include <memory>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "worker/collective/backend.h"

// Lockstep's store and operations in the terms of c10d, through which it reaches Gloo.
namespace lockstep::collective {

// A member can be slow for as long as its user's code is, and the coordinator ends the wait for a
// dead one. This only bounds the wait when the coordinator is gone too.
inline constexpr std::chrono::hours kStepTimeout(24);

c10::intrusive_ptr<c10d::Store> AsC10dStore(std::shared_ptr<Store> store, absl::Duration timeout);

c10::intrusive_ptr<c10d::Work> StartOn(c10d::Backend& backend, Operation operation);

}  // namespace lockstep::collective
