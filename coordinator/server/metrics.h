#pragma once

#include <string>

#include "lockstep/v1/job_service.pb.h"

namespace lockstep::coordinator {

// Returns the status in Prometheus's text format. docs/monitoring.md lists the metrics.
std::string FormatMetrics(const v1::GetStatusResponse& status);

}  // namespace lockstep::coordinator
