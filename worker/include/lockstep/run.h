#pragma once

#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "lockstep/data.h"
#include "lockstep/stateful.h"

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

// The training loop:
//
//   lockstep::Run run(*model, optimizer, train, {.global_batch = 128, .micro_batch = 32});
//   for (lockstep::Epoch epoch : run.epochs(10)) {
//     for (const lockstep::Step& step : epoch.steps(loss)) {
//       optimizer.step(schedule.at(step.number));
//     }
//     lockstep::Scores scores = run.evaluate(test, loss, {.name = "test"});
//   }
//
// A step's body runs only once the whole gradient is in .grad, so it needs no retry and no test of
// the rank. Every trainer must run the same code. Nothing here is thread-safe.
namespace lockstep {

namespace engine {
class Loop;
}

// The result of the loss function on one micro-batch.
struct Loss {
  // The mean loss over the micro-batch, as a scalar.
  at::Tensor value;
  // The number of things that the mean is over, such as labelled tokens. Default: the number of
  // samples.
  std::optional<double> weight;
  // Further scalar means, under the same names for every micro-batch.
  std::map<std::string, at::Tensor> metrics;
  // Tensors for evaluate() to gather, such as a class for each sample. Training ignores them.
  std::map<std::string, at::Tensor> predictions;
};

// Runs the model on one micro-batch, which is on the device. A trainer also calls it once before
// its first step, to warm up, and discards the result.
using LossFunction = std::function<Loss(const Batch&)>;

struct Scores {
  // Weighted means by name: "loss", and each metric.
  std::map<std::string, double> means;
  // Each of the loss's predictions, joined along its first dimension in the data's order, on the
  // CPU.
  std::map<std::string, at::Tensor> predictions;
};

struct RunOptions {
  // Samples per step, over all trainers.
  int64_t global_batch = 0;
  // Samples per forward pass. Divides global_batch, which is its default.
  std::optional<int64_t> micro_batch;
  // Decides the sample order and every random stream within the loop.
  int64_t seed = 0;
  bool shuffle = true;
  // Leaves out an epoch's last step if it is short.
  bool drop_last = false;
  // An order takes the place of shuffling. An epoch then has `epoch_size` positions. Default: the
  // data's size.
  SampleOrder order;
  std::optional<int64_t> epoch_size;
  // Runs the loss function under bfloat16 autocast.
  bool bf16 = false;
  // Makes the result the same bit for bit on any number of trainers.
  bool reproducible = false;
  // Whatever else decides the result, such as the learning rate. A trainer or a checkpoint whose
  // definition differs from the job's is rejected.
  std::map<std::string, std::string> definition;
  // Cuts a step into smaller micro-batches where the trainers could not share the given ones
  // evenly. That assumes a loss in which no sample depends on the others of its micro-batch.
  // Default: true unless micro_batch is given. A reproducible job is never recut.
  std::optional<bool> recut;
  // Sends float32 gradients over NCCL and Gloo as bfloat16.
  bool bf16_gradients = false;
};

struct EvaluateOptions {
  // The evaluation's name in the job's events.
  std::string name = "eval";
  // Default: micro_batch.
  std::optional<int64_t> batch_size;
};

struct Step {
  // Steps count from 1, across epochs.
  int64_t number = 0;
  // Weighted means over the step's micro-batches.
  double loss = 0;
  std::map<std::string, double> metrics;
  // The sum of the micro-batches' weights.
  double weight = 0;
};

// A sequence for one range-based for statement. Leaving the statement by `break` ends the job, with
// a final checkpoint. Leaving it by an exception discards this trainer's state.
template <typename Item>
class Range {
 public:
  class Iterator {
   public:
    explicit Iterator(Range& range) : range_(&range) {}
    const Item& operator*() const { return *range_->item_; }
    void operator++() { range_->item_ = range_->next_(); }
    bool operator==(std::default_sentinel_t /*end*/) const { return !range_->item_; }

   private:
    Range* range_;
  };

  // `leave` is called if the range is left before `next` has returned nothing. Its argument tells
  // whether an exception is the cause.
  Range(std::function<std::optional<Item>()> next, std::function<void(bool)> leave)
      : next_(std::move(next)), leave_(std::move(leave)) {}
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range() noexcept(false) {
    if (item_) leave_(std::uncaught_exceptions() > exceptions_);
  }

  Iterator begin() {
    item_ = next_();
    return Iterator(*this);
  }
  std::default_sentinel_t end() const { return {}; }

 private:
  std::function<std::optional<Item>()> next_;
  std::function<void(bool)> leave_;
  std::optional<Item> item_;
  int exceptions_ = std::uncaught_exceptions();
};

class Epoch {
 public:
  // Returns the epoch's remaining steps. The range ends once every trainer holds the last step's
  // state.
  Range<Step> steps(LossFunction loss) const;

  // Epochs count from 0.
  int64_t number;

 private:
  friend class Run;
  Epoch(engine::Loop& loop, int64_t epoch) : number(epoch), loop_(&loop) {}

  engine::Loop* loop_;
};

// One trainer's part in a job. A program that is started without a worker is its job's only
// trainer.
class Run {
 public:
  // The model must be on lockstep::device(). The first three arguments must outlive the Run.
  Run(torch::nn::Module& model, Stateful& optimizer, const Dataset& train,
      const RunOptions& options);
  // Takes SGD, Adam, AdamW, RMSprop and Adagrad. Wrap any other optimizer in a Stateful.
  Run(torch::nn::Module& model, torch::optim::Optimizer& optimizer, const Dataset& train,
      const RunOptions& options);
  ~Run();

  // Adds `thing` to the state, before the loop. `name` may hold letters, digits and underscores.
  void register_state(const std::string& name, Stateful& thing);
  // Returns numbers that are part of the state, such as the best score so far.
  std::map<std::string, double>& values();

  int64_t steps_per_epoch() const;
  // Returns the step at which the job ends. Ask within the loop, since it depends on the checkpoint
  // if a resume has changed the batch size or the data.
  int64_t total_steps() const;

  // Returns the job's remaining epochs, out of `count`. The job also ends after step `max_steps`.
  // The range ends once the final checkpoint is committed. A trainer that the job does not need
  // exits instead of leaving the range.
  Range<Epoch> epochs(int64_t count, std::optional<int64_t> max_steps = std::nullopt);
  // Returns the job's remaining steps, for a loop without epochs.
  Range<Step> steps(LossFunction loss, int64_t max_steps);

  // Evaluates `loss` on all of `data`, in eval mode and without gradients. The trainers share the
  // work, so all of them must make the same calls. The state is left as it was.
  Scores evaluate(const Dataset& data, const LossFunction& loss,
                  const EvaluateOptions& options = {});

  // Asks for a checkpoint before the next step, with `files` (their contents by name) in it. A
  // tag's newest checkpoint is never pruned.
  void save(const std::optional<std::string>& tag = std::nullopt,
            const std::map<std::string, std::string>& files = {});
  // Sends figures to the coordinator, which records them once, however many trainers call this.
  void log(const std::map<std::string, double>& figures);
  // Returns true on one trainer at most, within and after the loop. When that trainer is lost,
  // another becomes the leader.
  bool is_leader() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
