#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/store.h"
#include "lockstep/run.h"
#include "worker/engine/member.h"
#include "worker/engine/model.h"
#include "worker/engine/sampler.h"
#include "worker/engine/state.h"
#include "worker/engine/stepper.h"

namespace lockstep::engine {

// The user's two nested loops, turned inside out: each Next... call does all that lies between two
// runs of the user's code. State is sent, loaded and saved only in there.
class Loop {
 public:
  Loop(torch::nn::Module& module, Stateful& optimizer, const Dataset& train, RunOptions options);

  void Register(const std::string& name, Stateful& thing);
  int64_t steps_per_epoch() const { return batching_.steps_per_epoch(); }

  // Sets the job's length. Call it once, before NextEpoch().
  void Open(int64_t epochs);
  std::optional<int64_t> NextEpoch();
  void LeaveEpochs(bool by_exception);

  // Call it once in each epoch, before NextStep().
  void OpenSteps(LossFunction loss);
  std::optional<Step> NextStep();
  void LeaveSteps(bool by_exception);

  Scores Evaluate(const Dataset& data, const LossFunction& loss, const std::string& name);

 private:
  Facts Definition() const;
  std::optional<int64_t> FirstEpoch();
  std::optional<int64_t> Restore(const v1::Restore& order);
  void LoadCheckpoint();
  void End();

  bool Advance();
  void CommitBody();
  void Skip(const Totals& totals);
  void CloseSteps();
  void Enter(v1::Section section, int64_t step);
  int64_t EpochEnd() const;
  int64_t LastEpoch() const { return (total_steps_ - 1) / steps_per_epoch(); }

  const RunOptions options_;
  const Dataset& train_;
  const Batching batching_;
  const Numerics numerics_;
  const collective::BackendKind backend_;
  const Facts platform_;
  Model model_;
  State state_;
  int64_t total_steps_ = 0;

  std::unique_ptr<Member> member_;
  std::unique_ptr<Stepper> stepper_;
  LossFunction loss_;

  // Set on the trainer that restores the job, until its first steps().
  std::optional<v1::Position> restored_at_;
  std::optional<checkpoint::Checkpoint> checkpoint_;

  // Where the user's code is, which also names its next evaluation.
  v1::EvaluationKey here_;
  // The step whose body is running.
  Step step_;
  bool halt_agreed_ = false;
  bool stopped_ = false;
  int non_finite_in_a_row_ = 0;
};

}  // namespace lockstep::engine
