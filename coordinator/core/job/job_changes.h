#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/ids.h"
#include "coordinator/record.pb.h"

namespace lockstep::coordinator {

// JobChanges is what has to be stored about a job before any order that follows from it is sent.
struct JobChanges {
  JobId job;
  // The record is absent if only the progress has changed.
  std::optional<JobRecord> record;
  ProgressRecord progress;
  std::vector<v1::Event> events;
  // This is a new job's serialized v1::Code, if the job has any.
  std::string code;
};

}  // namespace lockstep::coordinator
