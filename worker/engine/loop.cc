#include "worker/engine/loop.h"

#include <algorithm>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include "common/protocol.h"
#include "lockstep/process.h"
#include "worker/collective/errors.h"
#include "worker/engine/evaluator.h"
#include "worker/engine/restore.h"

namespace lockstep::engine {
namespace {

// A few bad batches are bad luck. This many in a row mean that the model has diverged.
constexpr int kNonFiniteLimit = 20;

Batching MakeBatching(const RunOptions& options, const Dataset& train) {
  const Batching batching{.samples = train.size(),
                          .global_batch = options.global_batch,
                          .micro_batch = options.micro_batch.value_or(options.global_batch),
                          .seed = options.seed,
                          .shuffle = options.shuffle,
                          .drop_last = options.drop_last};
  if (batching.global_batch < 1 || batching.micro_batch < 1 ||
      batching.global_batch % batching.micro_batch != 0) {
    Refuse(absl::StrCat("micro_batch ", batching.micro_batch, " does not divide global_batch ",
                        batching.global_batch,
                        "; both must be positive, and the first a divisor of the second"));
  }
  if (batching.samples < 1) Refuse("the training data is empty");
  if (batching.steps_per_epoch() < 1) {
    Refuse(absl::StrCat("drop_last leaves nothing of ", batching.samples,
                        " samples with global_batch ", batching.global_batch,
                        "; lower global_batch, or turn drop_last off"));
  }
  return batching;
}

// Runs `code`, which calls the user's. What it throws is given to the coordinator as the cause of
// this trainer's end, ahead of the errors that the end causes on its peers.
template <typename Code>
auto Reporting(Code code) {
  try {
    return code();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    ReportFailure(collective::Summary(error), /*permanent=*/false);
    throw;
  }
}

}  // namespace

Loop::Loop(torch::nn::Module& module, Stateful& optimizer, const Dataset& train, RunOptions options)
    : options_(std::move(options)),
      train_(train),
      batching_(MakeBatching(options_, train)),
      numerics_{.device = device(), .bf16 = options_.bf16, .reproducible = options_.reproducible},
      backend_(numerics_.device.is_cpu() ? collective::Gloo() : collective::Nccl()),
      platform_(PrepareProcess(numerics_.device, options_.reproducible)),
      model_(module) {
  for (const auto& [name, tensor] : model_.state_dict()) {
    if (tensor.device() != numerics_.device) {
      Refuse(absl::StrCat("the model's ", name, " is on ", tensor.device().str(),
                          "; move the model to lockstep::device()"));
    }
  }
  state_.Add(checkpoint::kModelPart, model_);
  state_.Add("optimizer", optimizer);
}

void Loop::Register(const std::string& name, Stateful& thing) {
  if (member_ != nullptr) {
    Refuse(absl::StrCat("the state '", name, "' must be registered before the loop"));
  }
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  if (name.empty() || !std::ranges::all_of(name, allowed) || !state_.Add(name, thing)) {
    Refuse(absl::StrCat("state cannot be registered as '", name,
                        "'; choose an unused name of letters, digits and underscores"));
  }
}

Facts Loop::Definition() const {
  const auto flag = [](bool value) { return value ? "true" : "false"; };
  Facts facts{{"global_batch", absl::StrCat(batching_.global_batch)},
              {"micro_batch", absl::StrCat(batching_.micro_batch)},
              {"samples", absl::StrCat(batching_.samples)},
              {"seed", absl::StrCat(batching_.seed)},
              {"shuffle", flag(batching_.shuffle)},
              {"drop_last", flag(batching_.drop_last)},
              {"precision", options_.bf16 ? "bf16" : "float32"},
              {"reproducible", flag(options_.reproducible)}};
  facts.merge(state_.Describe());
  facts.insert(platform_.begin(), platform_.end());
  for (const auto& [name, value] : options_.definition) {
    facts.emplace(ValidUtf8(name), ValidUtf8(value));
  }
  return facts;
}

void Loop::Open(int64_t epochs) {
  if (member_ != nullptr) Refuse("a Run has one loop, so epochs() can be called only once");
  if (epochs < 1 || options_.max_steps.value_or(1) < 1) {
    Refuse("a job needs at least one epoch and one step");
  }
  if (__builtin_mul_overflow(epochs, steps_per_epoch(), &total_steps_)) total_steps_ = INT64_MAX;
  total_steps_ = std::min(total_steps_, options_.max_steps.value_or(total_steps_));

  const Facts facts = Definition();
  v1::Definition definition;
  definition.mutable_facts()->insert(facts.begin(), facts.end());
  definition.set_total_steps(total_steps_);
  definition.set_micro_batches(batching_.global_batch / batching_.micro_batch);
  absl::StatusOr<std::unique_ptr<Control>> control = Connect(definition);
  if (!control.ok()) Refuse(std::string(control.status().message()));
  member_ = std::make_unique<Member>(*std::move(control), state_, backend_, facts);
}

std::optional<int64_t> Loop::NextEpoch() {
  std::optional<int64_t> next;
  if (here_.section() == v1::SECTION_UNSPECIFIED) {
    next = FirstEpoch();
  } else if (here_.section() != v1::SECTION_AFTER_STEPS) {
    Refuse("every epoch must run its steps()");
  } else if (!member_->holds_state()) {
    next = std::max(here_.epoch() + 1, member_->control().orders()->epoch());
  } else if (!stopped_ && member_->position().step() < total_steps_) {
    next = here_.epoch() + 1;
  }
  if (!next || *next > LastEpoch()) {
    End();
    return std::nullopt;
  }
  here_.set_epoch(*next);
  member_->EnterEpoch(*next);
  Enter(v1::SECTION_BEFORE_STEPS, *next * steps_per_epoch());
  return next;
}

std::optional<int64_t> Loop::FirstEpoch() {
  const Control::Orders orders = member_->control().Await([](const v1::TrainerOrders& candidate) {
    return candidate.has_restore() || candidate.has_epoch();
  });
  return orders->has_restore() ? Restore(orders->restore()) : orders->epoch();
}

// Returns the epoch to start in, or nothing if the checkpoint is at the job's end already.
std::optional<int64_t> Loop::Restore(const v1::Restore& order) {
  absl::StatusOr<Restoration> found = FindCheckpoint(order, Definition());
  if (!found.ok()) Refuse(std::string(found.status().message()));
  checkpoint_ = std::move(found->checkpoint);
  v1::Position position;
  if (checkpoint_) position = found->report.checkpoints().rbegin()->position();

  const bool ended_here =
      checkpoint_ && found->report.checkpoints().rbegin()->lease() == order.final_lease();
  const bool at_end = ended_here || position.step() > total_steps_ ||
                      position.epoch() > LastEpoch() ||
                      (position.step() == total_steps_ && position.closed());
  if (at_end) {
    LoadCheckpoint();
    member_->Hold(position);
  } else if (position.closed() && position.step() == (position.epoch() + 1) * steps_per_epoch()) {
    // The code before the next epoch's steps has never run, so it has to see this state.
    LoadCheckpoint();
    position.set_epoch(position.epoch() + 1);
  }
  found->report.set_epoch(position.epoch());
  member_->control().Update(
      [&](v1::TrainerStatus& status) { *status.mutable_restored() = found->report; });
  if (at_end) return std::nullopt;
  position.set_closed(false);
  restored_at_ = position;
  return position.epoch();
}

void Loop::LoadCheckpoint() {
  if (!checkpoint_) return;
  try {
    state_.Load(ViewTensors(checkpoint_->parts));
  } catch (const std::exception& error) {
    Refuse(
        absl::StrCat("cannot load ", checkpoint_->path.string(), ": ", collective::Summary(error)));
  }
  checkpoint_.reset();
}

void Loop::LeaveEpochs(bool by_exception) {
  if (by_exception) {
    member_->Discard();
    return;
  }
  // A restored state is whole only once it has been loaded.
  if (restored_at_) {
    LoadCheckpoint();
    member_->Hold(*restored_at_);
  }
  End();
}

void Loop::End() {
  member_->Finish(/*close=*/here_.section() != v1::SECTION_UNSPECIFIED);
  here_.set_epoch(member_->position().epoch());
  Enter(v1::SECTION_AFTER_LOOP, member_->position().step());
}

void Loop::Enter(v1::Section section, int64_t step) {
  here_.set_section(section);
  here_.set_step(step);
  here_.set_call(0);
  Beat(section == v1::SECTION_STEP_BODY ? v1::ACTIVITY_STEP_BODY : v1::ACTIVITY_USER_CODE);
  if (section == v1::SECTION_STEP_BODY) {
    SeedRandom(numerics_.device, batching_.seed, RandomUse::kStepBody, step);
  } else if (section != v1::SECTION_AFTER_LOOP) {
    const RandomUse use =
        section == v1::SECTION_BEFORE_STEPS ? RandomUse::kBeforeSteps : RandomUse::kAfterSteps;
    SeedRandom(numerics_.device, batching_.seed, use, here_.epoch());
  }
}

int64_t Loop::EpochEnd() const {
  return std::min((here_.epoch() + 1) * steps_per_epoch(), total_steps_);
}

void Loop::OpenSteps(LossFunction loss) {
  if (here_.section() != v1::SECTION_BEFORE_STEPS) {
    Refuse("steps() can be called only once in each epoch");
  }
  loss_ = std::move(loss);
  if (restored_at_) {
    LoadCheckpoint();
    member_->Hold(*restored_at_);
    restored_at_.reset();
  }
  if (stepper_ == nullptr) {
    stepper_ = Reporting(
        [&] { return std::make_unique<Stepper>(model_, train_, batching_, numerics_, loss_); });
  }
  member_->EnterSteps();
}

std::optional<Step> Loop::NextStep() {
  if (here_.section() == v1::SECTION_STEP_BODY) {
    CommitBody();
    member_->SaveIfDue();
  }
  if (!Reporting([&] { return Advance(); })) {
    CloseSteps();
    return std::nullopt;
  }
  Enter(v1::SECTION_STEP_BODY, step_.number);
  return step_;
}

// Goes on until a step is ready for its body, and returns false if the epoch ends first.
bool Loop::Advance() {
  while (true) {
    if (member_->group() == nullptr) {
      halt_agreed_ = false;
      if (!member_->TakeSeat()) return false;
    }
    const int64_t number = member_->position().step() + 1;
    if (number > EpochEnd()) {
      if (member_->PassBarrier()) return false;
    } else if (halt_agreed_) {
      member_->LeaveSeat();
    } else if (auto totals =
                   stepper_->Run(number, loss_, *member_->group(), member_->AskedToHalt());
               !totals.ok()) {
      member_->LeaveSeat(totals.status());
    } else {
      halt_agreed_ = totals->halt;
      if (totals->non_finite || totals->weight == 0) {
        Skip(*totals);
        continue;
      }
      non_finite_in_a_row_ = 0;
      step_ = {.number = number, .loss = totals->loss, .metrics = std::move(totals->metrics)};
      return true;
    }
  }
}

void Loop::CommitBody() {
  v1::Event event;
  event.set_time(UnixSeconds(absl::Now()));
  v1::StepEvent& step = *event.mutable_step();
  step.set_loss(step_.loss);
  step.set_samples(batching_.StepSize((step_.number - 1) % steps_per_epoch()));
  step.mutable_metrics()->insert(step_.metrics.begin(), step_.metrics.end());
  member_->Commit(std::move(event));
}

void Loop::Skip(const Totals& totals) {
  std::string reason = "its micro-batches have no weight";
  if (totals.non_finite) {
    reason =
        absl::StrCat("the loss or gradient is not finite on ",
                     totals.culprit ? absl::StrCat("rank ", *totals.culprit) : "several ranks");
    if (++non_finite_in_a_row_ == kNonFiniteLimit) {
      Refuse(absl::StrCat("in step ", member_->position().step() + 1, " ", reason, ", as in the ",
                          kNonFiniteLimit - 1,
                          " steps before; lower the learning rate, or check the data"));
    }
  }
  v1::Event event;
  event.set_time(UnixSeconds(absl::Now()));
  event.mutable_skipped()->set_reason(reason);
  member_->Commit(std::move(event));
  member_->SaveIfDue();
}

void Loop::LeaveSteps(bool by_exception) {
  if (by_exception) {
    member_->Discard();
    return;
  }
  CommitBody();
  stopped_ = true;
  CloseSteps();
}

void Loop::CloseSteps() {
  const int64_t step = member_->holds_state() ? member_->position().step() : EpochEnd();
  member_->LeaveSteps(batching_.SamplesIn(step - (here_.epoch() * steps_per_epoch())));
  Enter(v1::SECTION_AFTER_STEPS, step);
}

Scores Loop::Evaluate(const Dataset& data, const LossFunction& loss, const std::string& name) {
  const Evaluation evaluation{model_,         data, loss, numerics_, batching_.micro_batch,
                              batching_.seed, name, here_};
  here_.set_call(here_.call() + 1);
  // What follows an evaluation is rare work, such as saving samples, even within a body.
  const absl::Cleanup resume = [] { Beat(v1::ACTIVITY_USER_CODE); };
  return Reporting([&] {
    return engine::Evaluate(evaluation, member_ == nullptr ? nullptr : &member_->control());
  });
}

}  // namespace lockstep::engine
