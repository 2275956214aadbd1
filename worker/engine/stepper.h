#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include <absl/status/statusor.h>

#include "lockstep/run.h"
#include "worker/collective/group.h"
#include "worker/engine/buffers.h"
#include "worker/engine/dealer.h"
#include "worker/engine/gradients.h"
#include "worker/engine/model.h"
#include "worker/engine/sampler.h"
#include "worker/engine/source.h"
#include "worker/engine/tally.h"
#include "worker/engine/work_timer.h"

namespace lockstep::engine {

// How the loss function is run.
struct Numerics {
  c10::Device device = c10::kCPU;
  bool bf16 = false;
  bool reproducible = false;
  bool bf16_gradients = false;
};

// The user's loss function, on a batch of its source's own kind.
using LossOf = std::function<Loss(const std::any&)>;

// Runs the loss function on one batch, checks what it gave, and fills in the weight.
Loss Forward(const LossOf& function, const Loaded& input, const Numerics& numerics);

// Computes the gradients of steps: everything between the end of one body and the start of the
// next.
class Stepper {
 public:
  // Runs one micro-batch and discards it. That pays for every lazy start-up before any other
  // trainer waits for this one, and shows which metrics there are. The first two arguments must
  // outlive the stepper.
  Stepper(Model& model, Source& data, Batching batching, const Numerics& numerics,
          const LossOf& loss, int64_t epoch);

  // Call it whenever a generation begins.
  void TakeSeat(const collective::Group& group);

  // Computes this trainer's share of `step`, which counts from 1, and reduces it over `group`. If
  // the totals are finite and have weight, .grad then holds the step's gradient and the buffers are
  // micro-batch 0's. Otherwise, and after an error, the model is as it was.
  absl::StatusOr<Totals> Run(int64_t step, const LossOf& loss, collective::Group& group,
                             bool ask_for_halt);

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

  void WarmUp(Model& model, const LossOf& loss);
  Loaded LoadFirst(Cut cut);
  void FitGradients();
  const Deal& DealOf(int64_t offset) const {
    return batching_.IsWhole(offset) ? dealer_.deal() : short_deal_;
  }
  Work WorkOf(int64_t offset) const;
  // Returns whether the feed had to start anew.
  bool Seek(int64_t step);
  void Measure(const Totals& totals, bool typical);
  absl::Status Reduce(int64_t step, const LossOf& loss, collective::Group& group,
                      bool ask_for_halt);

  Source& data_;
  const Batching batching_;
  const Numerics numerics_;
  const std::vector<at::Tensor> parameters_;
  Buffers buffers_;
  std::vector<std::string> metrics_;
  // Null when the trainers have changed.
  std::unique_ptr<Tally> tally_;
  std::unique_ptr<Gradients> gradients_;
  EpochOrder order_;
  Cursor cursor_;
  // The last step failed, and its collectives may still write to the gradients.
  bool abandoned_ = false;
  std::unique_ptr<Feed> feed_;

  // The present generation's.
  int rank_ = 0;
  bool shares_memory_;
  Dealer dealer_{1, 1};
  Deal short_deal_ = dealer_.deal();
  WorkTimer timer_;
  float pace_ = 0;
};

}  // namespace lockstep::engine
