#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "worker/state/lanes.h"
#include "worker/step/feed.h"

namespace lockstep::engine {

// The feed of a stream. A step takes one micro-batch from each lane that has not ended, and the
// epoch ends when all have.
//
// The cursor after each micro-batch travels in the step's reduction, so every trainer knows every
// lane's, and commits them with the step. Taking a lane over means reading up to its cursor, so
// lanes move only when the generation changes, and never for the trainers' speeds.
class StreamFeed final : public Feed {
 public:
  // `stream` must outlive the feed.
  StreamFeed(StreamSource& stream, BatchSizes sizes);

  // The caller adds this to the state.
  Stateful& lanes() { return committed_; }

  JobPlan Plan(int64_t epochs, std::optional<int64_t> max_steps) override;
  std::optional<int64_t> steps_per_epoch() const override { return std::nullopt; }
  int64_t receipts() const override { return sizes_.micro_batches; }

  void BeginEpoch(int64_t epoch) override;
  int64_t StepsBeforeEpoch() const override { return committed_.step; }
  std::optional<int64_t> LastStepOfEpoch() const override;
  int64_t SamplesOfEpochUpTo(int64_t /*step*/) const override {
    return committed_.In(epoch_).samples;
  }

  LoadedBatch LoadForWarmUp() override;

  void JoinGeneration(int rank, int trainers) override;
  StepPlan Seek(int64_t step) override;
  LoadedBatch Next() override;
  void Prefetch() override;
  bool OnReduced(int64_t step, const StepTotals& totals) override;
  int64_t SamplesOf(int64_t /*step*/) const override {
    return reduced_.samples - committed_.In(epoch_).samples;
  }
  bool EndsEpoch(int64_t /*step*/) const override { return reduced_.HaveEnded(); }
  void Commit() override { committed_ = reduced_; }

 private:
  [[noreturn]] void FailAsEmpty() const;

  StreamSource& stream_;
  const BatchSizes sizes_;
  int64_t total_steps_ = 0;
  int64_t last_epoch_ = 0;
  int64_t epoch_ = 0;
  Lanes committed_;
  // The lanes as the step that was last reduced leaves them.
  Lanes reduced_;

  std::unique_ptr<LaneReader> reader_;
  // Where the reader stands in each of its lanes that has not ended.
  std::map<int64_t, LaneCursor> read_up_to_;

  // The lane of each micro-batch of the present step, and the one that this trainer loads next.
  std::vector<int64_t> lane_of_;
  int64_t next_ = 0;

  // The remaining fields belong to the present generation.
  int rank_ = 0;
  // This deals out lanes, and not micro-batches.
  Assignment owners_ = Assignment::Even(1, 1);
  // These lanes have turned out to hold nothing in this epoch. A joiner cannot know that.
  std::set<int64_t> empty_;
};

}  // namespace lockstep::engine
