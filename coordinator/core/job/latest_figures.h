#pragma once

#include "coordinator/record.pb.h"

// These functions keep a job's latest scores and logged figures, for the list of jobs.
namespace lockstep::coordinator {

// Updates `progress.figures` for one of the job's events. The record says which steps a rollback
// may return to.
void UpdateLatestFigures(const v1::Event& event, const JobRecord& record, ProgressRecord& progress);

// Fills in the status's `scores`, `scores_step` and `logged`.
void DescribeLatestFigures(const ProgressRecord& progress, v1::JobStatus& status);

}  // namespace lockstep::coordinator
