#pragma once

#include <absl/functional/function_ref.h>

#include "lockstep/v1/trainer.pb.h"

namespace lockstep::engine {

// Takes what a trainer has to tell the coordinator. No call waits for it to be delivered.
class Reporter {
 public:
  virtual ~Reporter() = default;

  // Changes the trainer's status. The coordinator may miss any status but the newest.
  virtual void Update(absl::FunctionRef<void(v1::TrainerStatus&)> change) = 0;
  // Keeps a step event or a skipped event until the coordinator has recorded that step.
  virtual void ReportStep(v1::Event step) = 0;
  // Keeps a call of `log` until the coordinator has recorded it.
  virtual void ReportLog(v1::LogCall call) = 0;
};

}  // namespace lockstep::engine
