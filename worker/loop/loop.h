#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/job/fingerprint.h"
#include "lockstep/run.h"
#include "worker/data/sampler.h"
#include "worker/loop/fruitless_steps.h"
#include "worker/replica/replica.h"
#include "worker/state/earlier_passes.h"
#include "worker/state/model.h"
#include "worker/state/state.h"
#include "worker/step/step_runner.h"

namespace lockstep::engine {

// Returns the collective backend for this trainer's device, or fails the job if there is none.
collective::BackendKind BackendOfThisTrainer();

// Drives a Replica through epochs of steps over a data set or a stream. Both the C++ and the Python
// `Run` are thin layers over it.
//
// The user writes two nested loops, and each Next... call does all that lies between two pieces of
// the user's code. It belongs to the training thread.
class Loop {
 public:
  // The first four arguments must outlive the loop.
  Loop(Model& model, Stateful& optimizer, Stateful& values, TrainingData train,
       const RunOptions& options, Program program);

  // Adds a part to the state. It must come before Open().
  void Register(const std::string& name, Stateful& thing);
  // Fails the job if it reads a stream.
  int64_t steps_per_epoch() const;
  // Returns the step at which the job ends, or nothing if only its stream can tell. Fails the job
  // before the loop.
  std::optional<int64_t> total_steps() const;
  // Says how the program's settings come to hold if the job allows changes. It must come before
  // Open().
  void SetApplyChanges(ApplyChanges apply) { apply_changes_ = std::move(apply); }

  // Sets the job's length, and connects to the coordinator. Call it once, before NextEpoch(). A
  // program that counts only steps gives INT64_MAX epochs.
  void Open(int64_t epochs, std::optional<int64_t> max_steps);
  // Returns the next epoch's number, or nothing once the job's result is saved.
  std::optional<int64_t> NextEpoch();
  // Says that the user's code has left the outer loop, by `break` or by an exception.
  void LeaveEpochs(bool by_exception);

  // Call it once in each epoch, before NextStep(), with the passes that make up a step.
  void OpenSteps(std::vector<Pass> passes);
  // Commits the step whose body has just run, and returns the next with its gradients in .grad.
  std::optional<Step> NextStep();
  // Returns whether the step whose body is running is its epoch's last.
  bool StepEndsEpoch() const { return feed_->EndsEpoch(step_.number); }
  // Returns the step that completes the present epoch if that is known, even if the job ends first.
  std::optional<int64_t> EndOfEpoch() const { return feed_->LastStepOfEpoch(); }
  // Says that the user's code has left a step's body for good. After a `break` the step counts.
  void LeaveSteps(bool by_exception);
  // This is like a `break`, but the step that is open, if any, was not applied and does not count.
  void LeaveStepsUnapplied();

  // These are the methods of the same names in lockstep/run.h.
  Scores Evaluate(DataSource& data, const AnyLossFunction& loss, const EvaluateOptions& options);
  void Save(const std::optional<std::string>& tag, const std::map<std::string, std::string>& files);
  void Log(const std::map<std::string, double>& figures);
  bool IsLeader() const;
  // Returns false in an epoch that the job had left before this trainer could join.
  bool holds_state() const { return replica_ != nullptr && replica_->holds_state(); }
  // Tells the user something about the program, once in a job. Call it after Open().
  void Warn(const std::string& message);
  // Any thread may use the connection, which exists from Open() on.
  CoordinatorClient& coordinator() { return replica_->coordinator(); }

 private:
  void MakePlan();
  v1::Definition Definition() const;
  void OnJoined(const collective::Group& group);
  // Returns false if the epoch ends before another step is ready for its body.
  bool ReduceNextStep();
  void ApplyEarlierPass(const Pass& pass, const StepTotals& totals);
  void CommitBody();
  void CommitStep(v1::Event event);
  void CloseSteps();
  void Finish();
  void GiveUp();
  void RefuseIfAbandoned() const;
  bool IsInBody() const { return here_.section() == v1::SECTION_STEP_BODY && !abandoned_; }
  void EnterSection(v1::Section section, int64_t step);
  uint64_t SeedOfSection() const;
  void SendLogs();
  int64_t LastStepOfEpoch() const;

  Model& model_;
  const Program program_;
  // Its shuffle_version and its origin are known from the first epoch on.
  Batching batching_;
  const collective::BackendKind backend_;
  const Numerics numerics_;
  const JobFingerprint options_fingerprint_;
  // The user is told this when a batch is first cut. It is empty from then on.
  std::string warning_of_cut_;
  UnsavedBuffers unsaved_buffers_;
  EarlierPasses earlier_passes_;
  State state_;
  std::unique_ptr<Feed> feed_;
  // These are the arguments of Open(), and what follows from them.
  int64_t epochs_ = 0;
  std::optional<int64_t> max_steps_;
  JobPlan plan_;
  ApplyChanges apply_changes_;

  std::unique_ptr<Replica> replica_;
  std::unique_ptr<StepRunner> step_runner_;

  // Where the user's code is, which also names its next evaluation.
  v1::CallKey here_;
  int32_t log_calls_in_section_ = 0;
  // These calls of `log` count only once the effects of their section stand.
  std::vector<v1::LogCall> held_logs_;
  // The step whose body is running.
  Step step_;
  // The user's code has left the steps by `break`, or by an exception.
  bool stopped_ = false;
  bool abandoned_ = false;
  FruitlessSteps fruitless_steps_;
};

}  // namespace lockstep::engine
