#pragma once

#include "coordinator/record.pb.h"

namespace lockstep::coordinator {

// Adds a job's next event to its chart. Once the chart is full, neighbouring points are merged, and
// the oldest changes and stints are dropped.
void Extend(Chart& chart, const v1::Event& event);

}  // namespace lockstep::coordinator
