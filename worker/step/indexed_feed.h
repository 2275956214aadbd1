#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "worker/step/feed.h"

namespace lockstep::engine {

// The feed of a data set whose samples can be loaded by index. A step's samples follow from its
// number, so the feed has no state, and can move micro-batches from slow trainers to fast ones.
class IndexedFeed final : public Feed {
 public:
  // `data` and `batching` must outlive the feed.
  IndexedFeed(DataSource& data, const Batching& batching) : data_(data), job_(batching) {}

  JobPlan Plan(int64_t epochs, std::optional<int64_t> max_steps) override;
  std::optional<int64_t> steps_per_epoch() const override { return job_.steps_per_epoch(); }

  void BeginEpoch(int64_t epoch) override;
  int64_t StepsBeforeEpoch() const override { return before_offsets_ - batching_.earlier_steps; }
  std::optional<int64_t> LastStepOfEpoch() const override {
    return before_offsets_ + batching_.steps_per_epoch();
  }
  int64_t SamplesOfEpochUpTo(int64_t step) const override {
    return batching_.SamplesIn(step - before_offsets_);
  }

  LoadedBatch LoadForWarmUp() override { return LoadFirst(job_.CutOf(0, 1)); }
  std::optional<LoadedBatch> LoadTinyForWarmUp() override;

  void JoinGeneration(int rank, int trainers) override;
  StepPlan Seek(int64_t step) override;
  LoadedBatch Next() override;
  void Prefetch() override;
  bool OnReduced(int64_t step, const StepTotals& totals) override;
  int64_t SamplesOf(int64_t step) const override { return batching_.StepSize(OffsetOf(step)); }
  bool EndsEpoch(int64_t step) const override { return step == LastStepOfEpoch(); }
  void Commit() override;

 private:
  // This trainer's part of one step.
  struct Work {
    bool operator==(const Work&) const = default;

    StepCut cut;
    Share share;
  };

  // What `batches_` loads for a whole step, and for the epoch's last.
  struct Route {
    bool operator==(const Route&) const = default;

    Work whole_step;
    Work last_step;
  };

  int64_t OffsetOf(int64_t step) const { return step - 1 - before_offsets_; }
  const Assignment& AssignmentOf(int64_t offset) const {
    return batching_.IsWhole(offset) ? balancer_.assignment() : short_step_assignment_;
  }
  Work WorkOf(int64_t offset) const;
  void ShareLastStep();
  EpochOrder& Order();
  LoadedBatch LoadFirst(StepCut cut);
  bool IsAtStartOf(int64_t offset) const;
  void Open(int64_t offset);

  DataSource& data_;
  const Batching& job_;

  // These belong to the present epoch, whose offset 0 is the step after `before_offsets_`.
  int64_t epoch_ = 0;
  Batching batching_ = job_;
  int64_t before_offsets_ = 0;
  // This is made when it is first needed, since a late trainer skips epochs.
  std::optional<EpochOrder> order_;

  // The iterator has given `loaded_` micro-batches of the step at `offset_`.
  std::unique_ptr<BatchIterator> batches_;
  Route route_;
  int64_t offset_ = 0;
  int64_t loaded_ = 0;

  // The remaining fields belong to the present generation.
  int rank_ = 0;
  MicroBatchBalancer balancer_{1, 1};
  // An epoch's last step may be short, and is then shared evenly.
  Assignment short_step_assignment_ = balancer_.assignment();
  // These are the ranks' timings, as the last reduction has brought them.
  std::vector<float> timings_;
};

}  // namespace lockstep::engine
