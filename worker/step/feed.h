#pragma once

#include <cstdint>
#include <optional>

#include "worker/data/sampler.h"
#include "worker/data/source.h"
#include "worker/replica/restore.h"
#include "worker/step/micro_batch_balancer.h"
#include "worker/step/step_totals.h"

namespace lockstep::engine {

// The micro-batches of one step, and who computes them.
struct StepPlan {
  StepCut cut;
  Assignment assignment;
  // The step's samples, as far as that is known before they are loaded.
  int64_t samples = 0;
  // The step is whole and was loaded ahead, so its time says how fast this trainer is.
  bool typical = false;
};

// Deals a job's data out to its steps and trainers, and loads this trainer's share. It hides
// whether the data is indexed or a stream. Steps count from 1, across epochs. Not thread-safe.
//
// Each step calls Seek(), Next() for each micro-batch of the share, OnReduced() and Commit(). A
// step that fails or is interrupted on the way begins again with Seek().
class Feed {
 public:
  virtual ~Feed() = default;

  // Takes the job's length, and returns where it ends.
  virtual JobPlan Plan(int64_t epochs, std::optional<int64_t> max_steps) = 0;
  // Returns nothing for a stream.
  virtual std::optional<int64_t> steps_per_epoch() const = 0;
  // Returns how many receipts a step's reduction must have room for.
  virtual int64_t receipts() const { return 0; }

  virtual void BeginEpoch(int64_t epoch) = 0;
  // These describe the present epoch. A stream knows them only while it has the job's state, and
  // its last step only once that is committed.
  virtual int64_t StepsBeforeEpoch() const = 0;
  virtual std::optional<int64_t> LastStepOfEpoch() const = 0;
  virtual int64_t SamplesOfEpochUpTo(int64_t step) const = 0;

  // Returns a micro-batch to warm up on, which is the same on every trainer.
  virtual LoadedBatch LoadForWarmUp() = 0;
  // Returns a much smaller one, if the job may be recut.
  virtual std::optional<LoadedBatch> LoadTinyForWarmUp() { return std::nullopt; }

  // Call this whenever a generation begins, before Seek().
  virtual void JoinGeneration(int rank, int trainers) = 0;
  virtual StepPlan Seek(int64_t step) = 0;
  virtual LoadedBatch Next() = 0;
  // This is BatchIterator::Prefetch().
  virtual void Prefetch() = 0;
  // Takes what the trainers have told each other. Returns false if that changes the step's plan,
  // so that all of them have to compute it again.
  virtual bool OnReduced(int64_t step, const StepTotals& totals) = 0;
  // These describe the step that was last reduced.
  virtual int64_t SamplesOf(int64_t step) const = 0;
  virtual bool EndsEpoch(int64_t step) const = 0;
  // Says that the step's samples are used up.
  virtual void Commit() = 0;
};

}  // namespace lockstep::engine
