#pragma once

#include <cstdint>
#include <memory>

#include <absl/status/status.h>

#include "worker/collective/group.h"
#include "worker/step/gradients.h"
#include "worker/step/micro_batch_balancer.h"
#include "worker/step/step_totals.h"

namespace lockstep::engine {

// Sums one step's micro-batches, over all trainers, into the gradients' buckets and tail. A reducer
// serves one step, and is not thread-safe.
//
// For each micro-batch of its share, in order, the trainer adds the loss to the tail packer and
// calls Backward(), unless the weight is zero, and then calls EndMicroBatch(). At the end it calls
// Finish(). The buckets must be flat unless the group shares memory.
class Reducer {
 public:
  // Everything that this refers to must outlive the reducer.
  struct Context {
    Gradients& gradients;
    TailPacker& tail_packer;
    collective::Group& group;
    const Assignment& assignment;
    RankReport report;
    // This is RunOptions::bf16_gradients.
    bool bf16_gradients = false;
  };

  virtual ~Reducer() = default;

  virtual void Backward(int64_t micro_batch, const at::Tensor& loss, const Scale& scale) = 0;
  virtual void EndMicroBatch(int64_t micro_batch) = 0;
  // Later work on the caller's stream finds the sums. They are valid only once the group's Wait()
  // has succeeded.
  virtual absl::Status Finish() = 0;
};

// Returns the default reducer. It accumulates locally, and all-reduces each flat bucket while the
// last backward pass is still running. A sum in shared memory waits for the end of that pass
// instead, because it would compete for the same cores.
std::unique_ptr<Reducer> MakeOverlappingReducer(const Reducer::Context& context);

// Returns the reducer of reproducible mode. It adds the micro-batches in an order that does not
// depend on which trainer computed them.
std::unique_ptr<Reducer> MakeTreeReducer(const Reducer::Context& context);

}  // namespace lockstep::engine
