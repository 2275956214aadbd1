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

// Computes the gradient of each step, which is everything between the end of one step's body and
// the start of the next. It loads this trainer's share of the micro-batches, runs their forward and
// backward passes, and reduces the result over the group. Not thread-safe.
class StepRunner {
 public:
  // `model`, `data` and `layout` must outlive the runner.
  StepRunner(Model& model, DataSource& data, Layout& layout, Batching batching,
             const Numerics& numerics, int64_t epoch);

  // Runs a micro-batch and discards the result. That pays for every lazy initialisation before any
  // other trainer waits for this one, and shows which metrics there are. A trainer that holds the
  // job's state passes the number of `steps` that the state has had, and then also learns the
  // layout.
  void WarmUp(const AnyLossFunction& loss, std::optional<int64_t> steps);

  // Call this whenever a generation begins, before Run().
  void JoinGeneration(const collective::Group& group);

  // Computes this trainer's share of `step`, which counts from 1, and reduces it over `group`. If
  // the totals are finite, have weight and show no interrupt, .grad then holds the step's gradient
  // and the buffers are micro-batch 0's. Otherwise, and after an error, the model is as it was.
  //
  // The host waits for the device only once. So a weight that is on the device is assumed to be
  // positive. If one turns out to be 0, all trainers compute the step again and leave that
  // micro-batch out.
  //
  // The error is DataLoss if the trainers' models differ, and its message then names what differs.
  absl::StatusOr<StepTotals> Run(int64_t step, const AnyLossFunction& loss,
                                 collective::Group& group, StepRequests requests);
  // Puts the model's buffers back as they were before the last Run(). The optimizer must not have
  // stepped since.
  void UndoStep();

 private:
  // This trainer's part of one step.
  struct Work {
    bool operator==(const Work&) const = default;

    StepCut cut;
    Share share;
  };

  // The position of `batches_`: what it loads for a whole step and for an epoch's last step, and
  // which step comes next.
  struct Cursor {
    bool operator==(const Cursor&) const = default;

    Work whole_step;
    Work last_step;
    int64_t step = 0;
  };

  void DryRun(const AnyLossFunction& loss, const LoadedBatch& input, AroundForward around);
  void WarmUpEvaluation(const AnyLossFunction& loss, const LoadedBatch& input);
  LoadedBatch LoadFirst(StepCut cut);
  void RelearnLayoutIfStale(const AnyLossFunction& loss, int64_t step);
  NamedTensors Trainable() const;
  void CheckFrozenParameters() const;
  void PrepareGradients();
  const Assignment& AssignmentOf(int64_t offset) const {
    return batching_.IsWhole(offset) ? balancer_.assignment() : short_step_assignment_;
  }
  Work WorkOf(int64_t offset) const;
  // Positions `batches_` at `step`. Returns whether that took a new iterator, which has nothing
  // loaded ahead.
  bool Seek(int64_t step);
  void Rebalance(const StepTotals& totals, bool typical);
  absl::Status Reduce(int64_t step, const AnyLossFunction& loss, collective::Group& group,
                      const RankReport& report);
  void Accumulate(int64_t step, int64_t micro_batch, const LossResult& result, Reducer& reducer);

  Model& model_;
  DataSource& data_;
  Layout& layout_;
  const Batching batching_;
  const Numerics numerics_;
  Buffers buffers_;
  // The parameters that needed no gradient when the step began.
  std::vector<at::Tensor> frozen_;
  std::vector<std::string> metrics_;
  // This is null from a change of generation until PrepareGradients().
  std::unique_ptr<TailPacker> tail_packer_;
  std::unique_ptr<Gradients> gradients_;
  // What the tail packer and the gradients were made for, and a hash of where that puts each
  // tensor.
  int64_t layout_revision_ = 0;
  int64_t packed_buffers_ = 0;
  uint64_t layout_hash_ = 0;
  Digester digester_;
  EpochOrder order_;
  Cursor cursor_;
  // True if the last step failed, so that its collectives may still write to the gradients.
  bool last_step_failed_ = false;
  // Up to this step, weights on the device are read before their backward pass.
  int64_t check_weights_until_ = 0;
  std::unique_ptr<BatchIterator> batches_;

  // The remaining fields belong to the present generation.
  int rank_ = 0;
  bool shares_memory_;
  MicroBatchBalancer balancer_{1, 1};
  // An epoch's last step may be short, and is then shared evenly.
  Assignment short_step_assignment_ = balancer_.assignment();
  WorkTimer timer_;
  // This trainer's timing in the last step, or 0 if that step was not timed.
  float micro_batch_seconds_ = 0;
};

}  // namespace lockstep::engine
