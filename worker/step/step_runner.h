#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include <absl/status/statusor.h>

#include "lockstep/run.h"
#include "worker/collective/group.h"
#include "worker/state/digest.h"
#include "worker/state/layout.h"
#include "worker/state/model.h"
#include "worker/step/buffers.h"
#include "worker/step/feed.h"
#include "worker/step/forward.h"
#include "worker/step/forward_writes.h"
#include "worker/step/global_loss.h"
#include "worker/step/gradients.h"
#include "worker/step/reducer.h"
#include "worker/step/step_totals.h"
#include "worker/step/work_timer.h"

namespace lockstep::engine {

// Computes the gradient of each pass of each step. It takes this trainer's share of the
// micro-batches from the feed, runs them forward and backward, and reduces the result over the
// group. Not thread-safe.
class StepRunner {
 public:
  // `model`, `feed` and `layout` must outlive the runner. `global_batch` is a whole step's size.
  StepRunner(Model& model, Feed& feed, Layout& layout, int64_t seed, int64_t global_batch,
             const Numerics& numerics);

  // Sets what the steps compute from now on. With another number of passes than before, the runner
  // needs a new warm-up.
  void SetPasses(std::vector<Pass> passes);
  const std::vector<Pass>& passes() const { return passes_; }
  bool is_warm() const { return !metrics_.empty(); }

  // Runs a micro-batch through every pass, and discards the result. That pays for every lazy
  // initialisation before any other trainer waits for this one, and shows which metrics there are.
  // A trainer that holds the job's state passes the number of `steps` that the state has had, and
  // then also learns the layout.
  void WarmUp(std::optional<int64_t> steps);

  // Call this whenever a generation begins, before Run().
  void JoinGeneration(const collective::Group& group);

  // Computes this trainer's share of one pass of `step`, and reduces it over `group`. Passes count
  // from 0. If the totals are finite, have weight and show no interrupt, .grad then holds the whole
  // gradient and the buffers are micro-batch 0's. Otherwise, and after an error, the model is as it
  // was.
  //
  // The host waits for the device only once, unless features are gathered. So a weight that is on
  // the device is assumed to be positive. If one turns out to be 0, all trainers compute the pass
  // again and leave that micro-batch out.
  //
  // The error is DataLoss if the trainers' models differ, and its message then names what differs.
  absl::StatusOr<StepTotals> Run(int64_t step, size_t pass, collective::Group& group,
                                 StepRequests requests);
  // Puts the model's buffers back as they were before the last Run(). The optimizer must not have
  // stepped since.
  void UndoStep();

 private:
  // The pass that is being computed.
  struct Work {
    int64_t step = 0;
    size_t pass = 0;
    StepPlan plan;
    Share share;
    // These are the share's micro-batches, if they are used more than once.
    std::vector<LoadedBatch> kept;
  };

  // What a pass with features knows once those are gathered.
  struct Gathered {
    std::optional<GlobalLoss> loss;
    // The features of the share's first micro-batch still have their graph.
    Features first;
  };

  void DryRun(const LoadedBatch& input, AroundForward around);
  LossResult ForwardAlone(const Pass& pass, const LoadedBatch& input) const;
  void WarmUpEvaluation(const LoadedBatch& input);
  void RelearnLayoutIfStale(bool untrained);
  NamedTensors Trainable() const;
  void CheckFrozenParameters() const;
  void PrepareGradients();

  Work Begin(int64_t step, size_t pass);
  LoadedBatch Load(Work& work, int64_t micro_batch);
  void SeedMicroBatch(const Work& work, int64_t micro_batch) const;
  absl::Status Reduce(Work& work, collective::Group& group, const RankReport& report);
  absl::StatusOr<Gathered> Gather(Work& work, collective::Group& group, bool interrupts);
  void Compute(Work& work, int64_t micro_batch, Gathered& gathered, Reducer& reducer);
  LossResult ForwardAgain(const Work& work, int64_t micro_batch, const GlobalLoss& loss,
                          Features& first);
  void Accumulate(const Work& work, int64_t micro_batch, const LossResult& result,
                  Reducer& reducer);
  void Publish(const Work& work, StepTotals& totals);

  Model& model_;
  Feed& feed_;
  Layout& layout_;
  const int64_t seed_;
  const int64_t global_batch_;
  const Numerics numerics_;
  std::vector<Pass> passes_;
  // The names of each pass's metrics, as the warm-up has shown them.
  std::vector<std::vector<std::string>> metrics_;
  Buffers buffers_;
  // The parameters that needed no gradient when the pass began.
  std::vector<at::Tensor> frozen_;
  // This is null from a change of generation until PrepareGradients().
  std::unique_ptr<TailPacker> tail_packer_;
  std::unique_ptr<Gradients> gradients_;
  // What the tail packer and the gradients were made for, and a hash of where that puts each
  // tensor.
  int64_t layout_revision_ = 0;
  int64_t packed_buffers_ = 0;
  uint64_t layout_hash_ = 0;
  Digester digester_;
  // True if the last step failed, so that its collectives may still write to the gradients.
  bool last_step_failed_ = false;
  // Up to this step, weights on the device are read before their backward pass.
  int64_t check_weights_until_ = 0;
  int64_t next_check_of_features_ = 0;

  // The remaining fields belong to the present generation.
  int rank_ = 0;
  int trainers_ = 1;
  bool shares_memory_;
  // A pass leaves this for the next pass of its step.
  std::optional<Work> earlier_pass_;
  WorkTimer timer_;
  // This trainer's timing in the last step, or 0 if that step was not timed.
  float micro_batch_seconds_ = 0;
};

}  // namespace lockstep::engine
