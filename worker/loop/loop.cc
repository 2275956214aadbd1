#include "worker/loop/loop.h"

#include <algorithm>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include "common/job/steps.h"
#include "common/net/protocol.h"
#include "lockstep/process.h"
#include "worker/collective/cuda.h"
#include "worker/collective/errors.h"
#include "worker/loop/definition.h"
#include "worker/loop/evaluator.h"
#include "worker/runtime/kernel_settings.h"

namespace lockstep::engine {
namespace {

// A few bad batches are bad luck. This many in a row mean that the model has diverged.
constexpr int kNonFiniteLimit = 20;

constexpr absl::Duration kRestoreRetryDelay = absl::Seconds(1);

// Bounds what one call of `log` adds to the coordinator's database.
constexpr size_t kLogBytes = 64 << 10;

// Every status repeats the program's warnings, so these bound its size.
constexpr int kProgramWarnings = 32;
constexpr size_t kProgramWarningBytes = 4 << 10;

}  // namespace

collective::BackendKind BackendOfThisTrainer() {
  absl::StatusOr<collective::BackendKind> backend = collective::BackendFor(device());
  if (!backend.ok()) FailJob(std::string(backend.status().message()));
  return *std::move(backend);
}

Loop::Loop(Model& model, Stateful& optimizer, Stateful& values, Source& train,
           const RunOptions& options, Program program)
    : model_(model),
      train_(train),
      program_(std::move(program)),
      batching_(MakeBatching(options, train.size())),
      backend_(BackendOfThisTrainer()),
      numerics_{.device = backend_.device,
                .bf16 = options.bf16,
                .reproducible = options.reproducible,
                .bf16_gradients = options.bf16_gradients,
                .uses_streams = backend_.uses_streams},
      facts_(DescribeOptions(options, batching_)),
      warning_of_cut_(WarningOfCut(options)),
      unsaved_buffers_(model) {
  PrepareProcess(numerics_.device, options.reproducible);
  for (const auto& [name, tensor] : model_.state_dict())
    RequireOnDevice(name, tensor, numerics_.device);
  state_.Add(checkpoint::kModelPart, model_);
  state_.Add(kOptimizerPart, optimizer);
  state_.Add(kValuesPart, values);
  state_.Add(kUnsavedBuffersPart, unsaved_buffers_);
}

void Loop::Register(const std::string& name, Stateful& thing) {
  if (member_ != nullptr) {
    FailJob(absl::StrCat("the state '", name, "' must be registered before the loop"));
  }
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  if (name.empty() || !std::ranges::all_of(name, allowed) || !state_.Add(name, thing)) {
    FailJob(absl::StrCat("state cannot be registered as '", name,
                         "'; choose an unused name of letters, digits and underscores"));
  }
}

JobFingerprint Loop::Definition() const {
  JobFingerprint facts = state_.Describe();
  facts.insert(facts_.begin(), facts_.end());
  return facts;
}

void Loop::Open(int64_t epochs, std::optional<int64_t> max_steps) {
  static bool attached = false;
  if (member_ != nullptr) FailJob("a Run has one loop, so it cannot start another");
  if (HasWorker() && std::exchange(attached, true)) {
    FailJob("a job has one loop, but this program has started another; make that a job of its own");
  }
  if (epochs < 1 || max_steps.value_or(1) < 1) {
    FailJob("a job needs at least one epoch and one step");
  }
  shows_epochs_ = epochs != INT64_MAX;
  if (__builtin_mul_overflow(epochs, steps_per_epoch(), &total_steps_)) total_steps_ = INT64_MAX;
  total_steps_ = std::min(total_steps_, max_steps.value_or(total_steps_));

  if (numerics_.reproducible) {
    // The program may have changed these settings since it made the Run.
    for (auto& [name, value] : DescribeKernels(numerics_.device)) facts_[name] = std::move(value);
  }
  const JobFingerprint facts = Definition();
  v1::Definition definition;
  definition.mutable_facts()->insert(facts.begin(), facts.end());
  definition.set_total_steps(total_steps_);
  definition.set_micro_batches(batching_.sizes().micro_batches);
  definition.set_global_batch(batching_.global_batch);
  definition.set_recut(batching_.recut);
  definition.set_exchange_version(kExchangeVersion);
  absl::StatusOr<std::unique_ptr<CoordinatorClient>> control =
      HasWorker() ? Connect(definition) : CoordinateAlone(definition, program_);
  if (!control.ok()) FailJob(std::string(control.status().message()));
  member_ = std::make_unique<Member>(*std::move(control), state_, backend_, numerics_.reproducible,
                                     facts);
}

std::optional<int64_t> Loop::NextEpoch() {
  if (abandoned_) FailJob("the loop cannot go on after an exception has left its steps");
  std::optional<int64_t> next;
  if (here_.section() == v1::SECTION_UNSPECIFIED) {
    next = FirstEpoch();
  } else if (here_.section() != v1::SECTION_AFTER_STEPS) {
    FailJob("every epoch must run its steps()");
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
  CoordinatorClient& control = member_->control();
  control.Update(
      [sees = LookAround()](v1::TrainerStatus& status) { *status.mutable_sees() = sees; });
  for (std::optional<std::string> lacked;;) {
    const CoordinatorClient::Orders orders = control.Await([&](const v1::TrainerOrders& candidate) {
      return (candidate.has_restore() && candidate.restore().expected() != lacked) ||
             candidate.has_epoch();
    });
    batching_.shuffle_version = orders->shuffle_version();
    if (!orders->has_restore()) return orders->epoch();
    absl::StatusOr<Restoration> found =
        FindCheckpoint(orders->restore(), Definition(),
                       {total_steps_, LastEpoch(), batching_.ShuffleVersionOfNewRun()});
    if (found.ok() && !found->lacking) return Restore(orders->restore(), *std::move(found));
    if (found.ok()) {
      lacked = orders->restore().expected();
      control.Update([&](v1::TrainerStatus& status) { status.set_lacks(*lacked); });
    } else if (absl::IsUnavailable(found.status())) {
      control.Update([&](v1::TrainerStatus& status) {
        status.set_restore_error(ValidUtf8(found.status().message()));
      });
      absl::SleepFor(kRestoreRetryDelay);
    } else {
      FailJob(std::string(found.status().message()));
    }
  }
}

// Returns the epoch to start in, or nothing if the checkpoint is at the job's end already.
std::optional<int64_t> Loop::Restore(const v1::Restore& order, Restoration found) {
  checkpoint_ = std::move(found.checkpoint);
  donor_ = std::move(found.donor);
  batching_.shuffle_version = found.report.shuffle_version();
  v1::Position position;
  if (checkpoint_) position = found.report.checkpoints().rbegin()->position();

  const bool at_end = found.at_end;
  if (at_end) {
    LoadCheckpoint();
    member_->Hold(position);
  } else if (position.closed() && position.step() == (position.epoch() + 1) * steps_per_epoch()) {
    // The code before the next epoch's steps has never run, so it has to see this state.
    LoadCheckpoint();
    position.set_epoch(position.epoch() + 1);
  } else if (position.closed() && shows_epochs_ && order.facts().contains("command")) {
    found.report.add_warnings(
        absl::StrCat("the job had ended within epoch ", position.epoch(),
                     ", so the code after that epoch's steps will run a second time"));
  }
  found.report.set_epoch(position.epoch());
  member_->control().Update([&](v1::TrainerStatus& status) {
    *status.mutable_restored() = found.report;
    status.clear_restore_error();
  });
  if (at_end) return std::nullopt;
  position.set_closed(false);
  restored_at_ = position;
  return position.epoch();
}

void Loop::LoadCheckpoint() {
  if (const auto donor = std::exchange(donor_, std::nullopt)) {
    model_.load_state_dict(ViewTensors(donor->parts).at(checkpoint::kModelPart));
  }
  if (!checkpoint_) return;
  try {
    state_.Load(ViewTensors(checkpoint_->parts));
  } catch (const std::exception& error) {
    FailJob(absl::StrCat("cannot load ", checkpoint_->path, ": ", collective::Summary(error)));
  }
  checkpoint_.reset();
  held_logs_.clear();
}

// A restored state is whole only once it has overwritten the effects of the code before the steps.
void Loop::TakeUpRestored() {
  if (!restored_at_) return;
  LoadCheckpoint();
  member_->Hold(*restored_at_);
  restored_at_.reset();
}

void Loop::LeaveEpochs(bool by_exception) {
  if (by_exception || abandoned_) {
    GiveUp();
    return;
  }
  TakeUpRestored();
  End();
}

void Loop::GiveUp() {
  abandoned_ = true;
  member_->Discard();
  member_->control().Update([](v1::TrainerStatus& status) { status.set_gave_up(true); });
}

void Loop::End() {
  SendLogs();
  member_->Finish(/*close=*/here_.section() != v1::SECTION_UNSPECIFIED);
  here_.set_epoch(member_->position().epoch());
  Enter(v1::SECTION_AFTER_LOOP, member_->position().step());
}

void Loop::Enter(v1::Section section, int64_t step) {
  here_.set_section(section);
  here_.set_step(step);
  here_.set_call(0);
  log_calls_ = 0;
  state_.AwaitSnapshot();
  Beat(section == v1::SECTION_STEP_BODY ? v1::ACTIVITY_STEP_BODY : v1::ACTIVITY_USER_CODE);
  if (section == v1::SECTION_STEP_BODY) {
    SeedRandom(numerics_.device, SeedFor(batching_.seed, RandomUse::kStepBody, step));
  } else if (section != v1::SECTION_AFTER_LOOP) {
    const RandomUse use =
        section == v1::SECTION_BEFORE_STEPS ? RandomUse::kBeforeSteps : RandomUse::kAfterSteps;
    SeedRandom(numerics_.device, SeedFor(batching_.seed, use, here_.epoch()));
  }
}

int64_t Loop::EpochEnd() const {
  return std::min((here_.epoch() + 1) * steps_per_epoch(), total_steps_);
}

void Loop::OpenSteps(LossOf loss) {
  if (here_.section() != v1::SECTION_BEFORE_STEPS) {
    FailJob("steps() can be called only once in each epoch");
  }
  loss_ = std::move(loss);
  TakeUpRestored();
  if (step_runner_ == nullptr) {
    step_runner_ = std::make_unique<StepRunner>(model_, train_, state_.layout(), batching_,
                                                numerics_, here_.epoch());
    stepper_->WarmUp(
        loss_, member_->holds_state() ? std::optional(member_->position().step()) : std::nullopt);
  }
  SendLogs();
  member_->EnterSteps();
}

std::optional<Step> Loop::NextStep() {
  if (here_.section() == v1::SECTION_STEP_BODY) {
    CommitBody();
    AfterStep();
  }
  if (!Advance()) {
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
      agreed_ = {};
      if (!member_->TakeSeat()) return false;
      stepper_->TakeSeat(*member_->group());
      NoteStep(member_->position().step());
      if (!warning_of_cut_.empty() && batching_.sizes().CutFor(member_->group()->size()) > 1) {
        Warn(std::exchange(warning_of_cut_, ""));
      }
    }
    const int64_t number = member_->position().step() + 1;
    if (state_.request().pending()) {
      // The others may not have called `save`, and would then be in the next step.
      if (number <= EpochEnd() && !member_->has_compared()) {
        if (RunStep({.interrupt = true})) return true;
        continue;
      }
      member_->Compare();
      member_->AwaitRequestedSave();
    } else if (number > EpochEnd()) {
      if (member_->PassBarrier()) return false;
    } else if (agreed_.halt) {
      member_->LeaveSeat();
    } else if (RunStep(member_->NextRequests())) {
      return true;
    }
  }
}

// Returns whether the next step is then ready for its body.
bool Loop::RunStep(Requests requests) {
  const int64_t number = member_->position().step() + 1;
  absl::StatusOr<Totals> totals = stepper_->Run(number, loss_, *member_->group(), requests);
  member_->FinishComparing();
  if (absl::IsDataLoss(totals.status())) {
    member_->ReportDrift(totals.status().message());
    return false;
  }
  if (!totals.ok()) {
    member_->LeaveSeat(totals.status());
    return false;
  }
  if (totals->requests.interrupt) {
    member_->Compare();
    return false;
  }
  agreed_ = totals->requests;
  if (totals->non_finite || totals->weight == 0) {
    Skip(*totals);
    return false;
  }
  non_finite_in_a_row_ = 0;
  skipped_in_a_row_ = 0;
  step_ = {.number = number,
           .loss = totals->loss,
           .metrics = std::move(totals->metrics),
           .weight = totals->weight};
  return true;
}

void Loop::AfterStep() {
  if (agreed_.compare || agreed_.halt) member_->StartComparing();
  // A job that resumed from an untrained model would not know that its earlier steps were skipped.
  if (skipped_in_a_row_ < member_->position().step()) member_->SaveIfDue();
}

void Loop::CommitBody() {
  v1::Event event;
  event.set_time(UnixSeconds(absl::Now()));
  v1::StepEvent& step = *event.mutable_step();
  step.set_loss(step_.loss);
  step.set_samples(batching_.StepSize((step_.number - 1) % steps_per_epoch()));
  step.mutable_metrics()->insert(step_.metrics.begin(), step_.metrics.end());
  member_->Commit(std::move(event));
  SendLogs();
}

void Loop::Skip(const Totals& totals) {
  std::string reason = "its micro-batches have no weight";
  if (totals.non_finite) {
    reason =
        absl::StrCat("the loss or gradient is not finite on ",
                     totals.culprit ? absl::StrCat("rank ", *totals.culprit) : "several ranks");
    if (++non_finite_in_a_row_ == kNonFiniteLimit) {
      FailJob(absl::StrCat("in step ", member_->position().step() + 1, " ", reason, ", as in the ",
                           kNonFiniteLimit - 1,
                           " steps before; lower the learning rate, or check the data"));
    }
  }
  // A job that skips a whole epoch, or all of its steps, learns nothing from its data.
  if (++skipped_in_a_row_ ==
      std::min(total_steps_, std::max<int64_t>(steps_per_epoch(), kNonFiniteLimit))) {
    FailJob(absl::StrCat("all ", skipped_in_a_row_, " steps up to step ",
                         member_->position().step() + 1, " were skipped, the last because ", reason,
                         "; check the data and the loss"));
  }
  v1::Event event;
  event.set_time(UnixSeconds(absl::Now()));
  event.mutable_skipped()->set_reason(reason);
  member_->Commit(std::move(event));
  AfterStep();
}

void Loop::LeaveSteps(bool by_exception) {
  if (by_exception) {
    GiveUp();
    return;
  }
  CommitBody();
  stopped_ = true;
  CloseSteps();
}

void Loop::LeaveStepsUnapplied() {
  if (here_.section() == v1::SECTION_STEP_BODY) {
    stepper_->TakeBack();
    held_logs_.clear();
  }
  stopped_ = true;
  CloseSteps();
}

void Loop::CloseSteps() {
  const int64_t step = member_->holds_state() ? member_->position().step() : EpochEnd();
  member_->LeaveSteps(batching_.SamplesIn(step - (here_.epoch() * steps_per_epoch())));
  Enter(v1::SECTION_AFTER_STEPS, step);
}

Scores Loop::Evaluate(Source& data, const LossOf& loss, const EvaluateOptions& options) {
  const Evaluation evaluation{
      model_,         state_.layout(), data,
      loss,           numerics_,       options.batch_size.value_or(batching_.micro_batch),
      batching_.seed, options.name,    here_};
  here_.set_call(here_.call() + 1);
  // What follows an evaluation is rare work, such as saving samples, even within a body.
  const absl::Cleanup resume = [] { Beat(v1::ACTIVITY_USER_CODE); };
  return engine::Evaluate(evaluation, member_ == nullptr ? nullptr : &member_->control());
}

void Loop::Save(const std::optional<std::string>& tag,
                const std::map<std::string, std::string>& files) {
  if (here_.section() == v1::SECTION_AFTER_LOOP) {
    FailJob(
        "save() comes too late after the loop, whose final checkpoint is taken; call it in the "
        "last epoch or step");
  }
  state_.request().Add(tag, files, model_);
}

void Loop::Log(const std::map<std::string, double>& figures) {
  if (figures.empty()) return;
  v1::LogCall call;
  *call.mutable_key() = here_;
  call.mutable_key()->set_call(log_calls_++);
  call.set_time(UnixSeconds(absl::Now()));
  for (const auto& [name, value] : figures) (*call.mutable_values())[ValidUtf8(name)] = value;
  if (call.ByteSizeLong() > kLogBytes)
    FailJob("log() takes at most 64 KiB of names and figures at a time");
  held_logs_.push_back(call);
  if (here_.section() != v1::SECTION_AFTER_STEPS && here_.section() != v1::SECTION_AFTER_LOOP)
    return;
  SendLogs();
  if (here_.section() == v1::SECTION_AFTER_LOOP) {
    // The program may exit next.
    member_->control().Await([&](const v1::TrainerOrders& orders) {
      return !orders.leads() || Order(orders.recorded_log()) >= Order(call.key());
    });
    Beat(v1::ACTIVITY_USER_CODE);
  }
}

// What a trainer logs without the job's state is not about the job.
void Loop::SendLogs() {
  for (v1::LogCall& call : std::exchange(held_logs_, {})) {
    if (member_->holds_state()) member_->control().ReportLog(std::move(call));
  }
}

void Loop::Warn(const std::string& message) {
  member_->control().Update([&](v1::TrainerStatus& status) {
    if (status.program_warnings_size() < kProgramWarnings) {
      status.add_program_warnings(ValidUtf8(message.substr(0, kProgramWarningBytes)));
    }
  });
}

bool Loop::IsLeader() const {
  if (here_.section() == v1::SECTION_UNSPECIFIED) {
    FailJob("a job has no leader before its loop; ask within the loop, or use once_per_node");
  }
  // Until a checkpoint is loaded, the model here is not the job's.
  return !checkpoint_ && member_->control().orders()->leads();
}

}  // namespace lockstep::engine
