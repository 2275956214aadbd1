#pragma once

#include <cstdint>
#include <memory>

#include <absl/status/status.h>

#include "worker/collective/group.h"
#include "worker/step/gradients.h"
#include "worker/step/micro_batch_balancer.h"
#include "worker/step/step_totals.h"

namespace lockstep::engine {

// Sums one step's micro-batches, over all trainers, into the gradients' buckets and tail.
//
// For each micro-batch of its share, in order, the trainer adds the loss to the tally, calls
// Backward() unless the weight is zero, and calls EndMicroBatch(). Then it calls Finish().
// The buckets are flat unless the group shares memory.
class Reducer {
 public:
  // Everything here must outlive the reducer.
  struct Context {
    Gradients& gradients;
    Tally& tally;
    collective::Group& group;
    const Deal& deal;
    Remarks remarks;
    // See RunOptions.
    bool bf16_gradients = false;
  };

  virtual ~Reducer() = default;

  virtual void Backward(int64_t micro_batch, const at::Tensor& loss, const Scale& scale) = 0;
  virtual void EndMicroBatch(int64_t micro_batch) = 0;
  // Later work on the caller's stream finds the sums, which count once the group's Wait() succeeds.
  virtual absl::Status Finish() = 0;
};

// Accumulates locally, and all-reduces each flat bucket while the last backward pass is still
// running. A sum in shared memory waits for the end of that pass, as it is work for the same cores.
std::unique_ptr<Reducer> MakeOverlappingReducer(const Reducer::Context& context);

// Adds the micro-batches in an order that does not depend on who computed them.
std::unique_ptr<Reducer> MakeTreeReducer(const Reducer::Context& context);

}  // namespace lockstep::engine
