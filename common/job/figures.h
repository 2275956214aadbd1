#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "lockstep/v1/event.pb.h"

namespace lockstep {

// Figures are the numbers in one event, under the names that charts and tables give them.
struct Figures {
  int64_t step = 0;
  // A step has "train/loss", an evaluation "NAME/loss", and a call of `log` the program's names.
  std::map<std::string, double> values;
};

// Returns nothing unless the event is a step, a skipped step, an evaluation or a call of `log`.
std::optional<Figures> FiguresOf(const v1::Event& event);

}  // namespace lockstep
