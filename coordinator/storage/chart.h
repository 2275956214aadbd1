#pragma once

#include "coordinator/record.pb.h"

namespace lockstep::coordinator {

// Adds a job's next event to its chart, the summary of its history that the web page draws. Once
// the chart is full, neighbouring points are merged, and the oldest of the rest is dropped.
void ExtendChart(Chart& chart, const v1::Event& event);

}  // namespace lockstep::coordinator
