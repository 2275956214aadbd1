#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include <absl/status/statusor.h>

#include "lockstep/run.h"
#include "worker/collective/group.h"
#include "worker/data/sampler.h"
#include "worker/data/source.h"
#include "worker/state/digest.h"
#include "worker/state/layout.h"
#include "worker/state/model.h"
#include "worker/step/buffers.h"
#include "worker/step/forward.h"
#include "worker/step/forward_writes.h"
#include "worker/step/gradients.h"
#include "worker/step/micro_batch_balancer.h"
#include "worker/step/reducer.h"
#include "worker/step/step_totals.h"
#include "worker/step/work_timer.h"

namespace lockstep::engine {

// Computes the gradients of steps: everything between the end of one body and the start of the
// next.
class StepRunner {
 public:
  // The first three arguments must outlive the stepper.
  StepRunner(Model& model, Source& data, Layout& layout, Batching batching,
             const Numerics& numerics, int64_t epoch);

  // Runs a micro-batch and discards it. That pays for every lazy start-up before any other trainer
  // waits for this one, and shows which metrics there are. If the trainer holds the job's state, of
  // so many `steps`, it also learns the layout.
  void WarmUp(const LossOf& loss, std::optional<int64_t> steps);

  // Call it whenever a generation begins.
  void TakeSeat(const collective::Group& group);

  // Computes this trainer's share of `step`, which counts from 1, and reduces it over `group`. If
  // the totals are finite, have weight and show no interrupt, .grad then holds the step's gradient
  // and the buffers are micro-batch 0's. Otherwise, and after an error, the model is as it was.
  //
  // The host waits for the device once. So a weight that is on the device is taken to be positive,
  // and if one turns out to be 0, all trainers compute the step again and leave that one out.
  //
  // The error is DataLoss if the trainers' models differ, and its message then says in what.
  absl::StatusOr<Totals> Run(int64_t step, const LossOf& loss, collective::Group& group,
                             Requests requests);
  // Puts the model back as it was before the last Run(), which no update has followed.
  void TakeBack();

 private:
  // What this trainer does of a step.
  struct Work {
    bool operator==(const Work&) const = default;

    Cut cut;
    Share share;
  };

  // Where the feed stands: what it loads for a whole step and for an epoch's last, and which is
  // next.
  struct Cursor {
    bool operator==(const Cursor&) const = default;

    Work usual;
    Work last;
    int64_t step = 0;
  };

  void Rehearse(const LossOf& loss, const Loaded& input, AroundForward around);
  void WarmUpEvaluation(const LossOf& loss, const Loaded& input);
  Loaded LoadFirst(Cut cut);
  void FollowModel(const LossOf& loss, int64_t step);
  NamedTensors Trainable() const;
  void CheckFrozenParameters() const;
  void FitGradients();
  const Deal& DealOf(int64_t offset) const {
    return batching_.IsWhole(offset) ? balancer_.deal() : short_deal_;
  }
  Work WorkOf(int64_t offset) const;
  // Returns whether the feed had to start anew.
  bool Seek(int64_t step);
  void Measure(const Totals& totals, bool typical);
  absl::Status Reduce(int64_t step, const LossOf& loss, collective::Group& group,
                      const Remarks& remarks);
  void Accumulate(int64_t step, int64_t micro_batch, const LossResult& result, Reducer& reducer);

  Model& model_;
  Source& data_;
  Layout& layout_;
  const Batching batching_;
  const Numerics numerics_;
  Buffers buffers_;
  // The parameters that needed no gradient when the step began.
  std::vector<at::Tensor> frozen_;
  std::vector<std::string> metrics_;
  // Null when the trainers have changed.
  std::unique_ptr<Tally> tally_;
  std::unique_ptr<Gradients> gradients_;
  // What those two were made for, and a hash of where that puts each tensor.
  int64_t layout_revision_ = 0;
  int64_t packed_buffers_ = 0;
  uint64_t layout_hash_ = 0;
  Digester digester_;
  EpochOrder order_;
  Cursor cursor_;
  // The last step failed, and its collectives may still write to the gradients.
  bool abandoned_ = false;
  // Up to this step, weights on the device are read before their backward pass.
  int64_t wary_until_ = 0;
  std::unique_ptr<Feed> feed_;

  // The present generation's.
  int rank_ = 0;
  bool shares_memory_;
  MicroBatchBalancer balancer_{1, 1};
  Deal short_deal_ = balancer_.deal();
  WorkTimer timer_;
  float pace_ = 0;
};

}  // namespace lockstep::engine
