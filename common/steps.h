#pragma once

#include <cstdint>
#include <utility>

#include "lockstep/v1/event.pb.h"

namespace lockstep {

// Of a step event or a skipped event.
inline std::pair<int64_t, int64_t> GenerationAndStep(const v1::Event& event) {
  return event.has_step() ? std::pair(event.step().generation(), event.step().step())
                          : std::pair(event.skipped().generation(), event.skipped().step());
}

}  // namespace lockstep
