#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/store.h"
#include "lockstep/run.h"
#include "worker/data/sampler.h"
#include "worker/replica/replica.h"
#include "worker/replica/restore.h"
#include "worker/state/model.h"
#include "worker/state/state.h"
#include "worker/step/step_runner.h"

namespace lockstep::engine {

// Refuses if this trainer's device has none.
collective::BackendKind BackendOfThisTrainer();

// The user's two nested loops, turned inside out: each Next... call does all that lies between two
// runs of the user's code. State is sent, loaded and saved only in there.
class Loop {
 public:
  // All that is given by reference must outlive the loop.
  Loop(Model& model, Stateful& optimizer, Stateful& values, Source& train,
       const RunOptions& options, Program program);

  void Register(const std::string& name, Stateful& thing);
  int64_t steps_per_epoch() const { return batching_.steps_per_epoch(); }

  // Sets the job's length. Call it once, before NextEpoch(). A program without epochs gives
  // INT64_MAX.
  void Open(int64_t epochs, std::optional<int64_t> max_steps);
  std::optional<int64_t> NextEpoch();
  void LeaveEpochs(bool by_exception);

  // Call it once in each epoch, before NextStep().
  void OpenSteps(LossOf loss);
  std::optional<Step> NextStep();
  void LeaveSteps(bool by_exception);
  // Like LeaveSteps(false), but the step that is open, if any, was not applied and does not count.
  void LeaveStepsUnapplied();

  // See Run.
  Scores Evaluate(Source& data, const LossOf& loss, const EvaluateOptions& options);
  void Save(const std::optional<std::string>& tag, const std::map<std::string, std::string>& files);
  void Log(const std::map<std::string, double>& figures);
  bool IsLeader() const;
  // Tells the user something about the program, once in a job. Call it after Open().
  void Warn(const std::string& message);

 private:
  JobFingerprint Definition() const;
  std::optional<int64_t> FirstEpoch();
  std::optional<int64_t> Restore(const v1::Restore& order, Restoration found);
  void LoadCheckpoint();
  void TakeUpRestored();
  void End();
  void GiveUp();

  bool Advance();
  bool RunStep(Requests requests);
  void AfterStep();
  void CommitBody();
  void Skip(const Totals& totals);
  void CloseSteps();
  void SendLogs();
  void Enter(v1::Section section, int64_t step);
  int64_t EpochEnd() const;
  int64_t LastEpoch() const { return (total_steps_ - 1) / steps_per_epoch(); }

  Model& model_;
  Source& train_;
  const Program program_;
  // Its shuffle_version is known from the first epoch on.
  Batching batching_;
  const collective::BackendKind backend_;
  const Numerics numerics_;
  // What the options and the platform add to the definition.
  JobFingerprint facts_;
  // It is empty once it has been given.
  std::string warning_of_cut_;
  UnsavedBuffers unsaved_buffers_;
  State state_;
  int64_t total_steps_ = 0;
  bool shows_epochs_ = true;

  std::unique_ptr<Member> member_;
  std::unique_ptr<StepRunner> step_runner_;
  LossOf loss_;

  // Set on the trainer that restores the job, until its first steps().
  std::optional<v1::Position> restored_at_;
  std::optional<checkpoint::Checkpoint> checkpoint_;
  std::optional<checkpoint::Checkpoint> donor_;

  // Where the user's code is, which also names its next evaluation.
  v1::CallKey here_;
  // The calls of `log` in this section, and those that count only once its effects stand.
  int32_t log_calls_ = 0;
  std::vector<v1::LogCall> held_logs_;
  // The step whose body is running.
  Step step_;
  // What the members have agreed to do after it.
  Requests agreed_;
  bool stopped_ = false;
  bool abandoned_ = false;
  int non_finite_in_a_row_ = 0;
  int64_t skipped_in_a_row_ = 0;
};

}  // namespace lockstep::engine
