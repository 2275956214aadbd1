#pragma once

#include <cstdint>
#include <tuple>
#include <utility>

#include "lockstep/v1/event.pb.h"
#include "lockstep/v1/trainer.pb.h"

// These sort keys put a trainer's steps, and its calls of `log` and `evaluate`, in order.
namespace lockstep {

// Returns the key of a step event or a skipped event.
inline std::pair<int64_t, int64_t> GenerationAndStep(const v1::Event& event) {
  return event.has_step() ? std::pair(event.step().generation(), event.step().step())
                          : std::pair(event.skipped().generation(), event.skipped().step());
}

// Returns a key that sorts calls into the order in which a trainer makes them.
inline auto Order(const v1::CallKey& key) {
  return std::tuple(key.step(), key.epoch(), key.section(), key.call());
}

}  // namespace lockstep
