#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/collective/group.h"
#include "worker/step/feed.h"
#include "worker/step/forward.h"

// A loss over the features of a whole step, such as a contrastive one.
//
// The trainers gather the features of all micro-batches. Each then computes the whole loss, and its
// gradient with respect to the features, and carries its own rows of that gradient back through the
// model. So the sum over the micro-batches is the gradient that one process would get. This is
// known as gradient caching.
namespace lockstep::engine {

// Runs `function` on one micro-batch, and fails the job if the result is malformed.
Features Encode(const FeatureFunction& function, const LoadedBatch& input,
                const Numerics& numerics);

// The features of a whole step, in the order of its samples.
struct StepFeatures {
  Features features;
  // These are the rows that came from each micro-batch of this trainer's share.
  std::vector<at::Tensor> own_rows;
};

// Gathers the features of a step from each trainer's `share`. Every member must call it. Returns
// nothing if this trainer has no share, or if any micro-batch has no features.
absl::StatusOr<std::optional<StepFeatures>> GatherFeatures(const std::vector<Features>& share,
                                                           const StepPlan& plan,
                                                           collective::Group& group);

// Returns the features of a step of `samples` that repeats one micro-batch, for a warm-up.
StepFeatures RepeatFeatures(const Features& features, int64_t samples);

class GlobalLoss {
 public:
  // Runs the forward and backward passes of `loss`. The parameters that the loss uses itself, such
  // as a temperature, then have their whole gradient in .grad.
  GlobalLoss(const AnyLossFunction& loss, StepFeatures step, const Numerics& numerics);

  // Returns the loss, with an objective that has the same gradient as the loss with respect to
  // `features`. Those are of the micro-batch that is number `own` within the share.
  LossResult Through(const Features& features, size_t own) const;
  // Fails the job unless `features` are, within rounding, those that were gathered from that
  // micro-batch. It waits for the device.
  void RequireAsGathered(const Features& features, size_t own) const;

 private:
  StepFeatures step_;
  LossResult result_;
};

}  // namespace lockstep::engine
