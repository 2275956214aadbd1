#include "worker/loop/loop.h"

#include <algorithm>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include "common/job/fingerprint.h"
#include "common/job/steps.h"
#include "common/net/protocol.h"
#include "lockstep/process.h"
#include "worker/collective/cuda.h"
#include "worker/loop/definition.h"
#include "worker/loop/evaluator.h"
#include "worker/replica/connect.h"
#include "worker/runtime/activity.h"
#include "worker/runtime/failure.h"
#include "worker/runtime/kernel_settings.h"
#include "worker/runtime/random.h"
#include "worker/runtime/torch_settings.h"
#include "worker/step/indexed_feed.h"
#include "worker/step/stream_feed.h"

namespace lockstep::engine {
namespace {

// The calls of `log` and `evaluate` that follow each pass of a step are numbered in a range of
// their own, since a trainer may have joined after the earlier passes.
constexpr int kCallsPerPass = 1 << 20;
constexpr size_t kMostPasses = 1 << 10;

// This bounds what one call of `log` adds to the coordinator's database.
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

Loop::Loop(Model& model, Stateful& optimizer, Stateful& values, TrainingData train,
           const RunOptions& options, Program program)
    : model_(model),
      program_(std::move(program)),
      batching_(MakeBatching(options, train)),
      backend_(BackendOfThisTrainer()),
      numerics_{.device = backend_.device,
                .bf16 = options.bf16,
                .reproducible = options.reproducible,
                .bf16_gradients = options.bf16_gradients,
                .uses_streams = backend_.uses_streams},
      options_fingerprint_(DescribeOptions(options, batching_)),
      warning_of_cut_(RecutWarning(options)),
      unsaved_buffers_(model) {
  PrepareProcess(numerics_.device, options.reproducible);
  for (const auto& [name, tensor] : model_.state_dict())
    RequireOnDevice(name, tensor, numerics_.device);
  state_.Add(checkpoint::kModelPart, model_);
  state_.Add(kOptimizerPart, optimizer);
  state_.Add(kValuesPart, values);
  state_.Add(kUnsavedBuffersPart, unsaved_buffers_);
  state_.Add(kEarlierPassesPart, earlier_passes_);
  if (StreamSource* const* stream = std::get_if<StreamSource*>(&train)) {
    auto feed = std::make_unique<StreamFeed>(**stream, batching_.sizes());
    state_.Add(kLanesPart, feed->lanes());
    feed_ = std::move(feed);
  } else {
    feed_ = std::make_unique<IndexedFeed>(*std::get<DataSource*>(train), batching_);
  }
}

int64_t Loop::steps_per_epoch() const {
  const std::optional<int64_t> steps = feed_->steps_per_epoch();
  if (!steps) FailJob("a stream's steps_per_epoch is not known; give the job's length in steps");
  return *steps;
}

std::optional<int64_t> Loop::total_steps() const {
  if (here_.section() == v1::SECTION_UNSPECIFIED) {
    FailJob("total_steps depends on the checkpoint that the job resumes; ask within the loop");
  }
  return plan_.total_steps < INT64_MAX ? std::optional(plan_.total_steps) : std::nullopt;
}

void Loop::Register(const std::string& name, Stateful& thing) {
  if (replica_ != nullptr) {
    FailJob(absl::StrCat("the state '", name, "' must be registered before the loop"));
  }
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  if (name.empty() || !std::ranges::all_of(name, allowed) || !state_.Add(name, thing)) {
    FailJob(absl::StrCat("state cannot be registered as '", name,
                         "'; choose an unused name of letters, digits and underscores"));
  }
}

void Loop::Open(int64_t epochs, std::optional<int64_t> max_steps) {
  if (replica_ != nullptr) FailJob("a Run has one loop, so it cannot start another");
  if (epochs < 1 || max_steps.value_or(1) < 1) {
    FailJob("a job needs at least one epoch and one step");
  }
  epochs_ = epochs;
  max_steps_ = max_steps;
  MakePlan();
  const v1::Definition definition = Definition();
  replica_ = std::make_unique<Replica>(
      state_, ConnectProcess(definition, program_),
      Replica::Options{.fingerprint = {definition.facts().begin(), definition.facts().end()},
                       .backend = backend_,
                       .uses_all_to_all = numerics_.reproducible,
                       .on_joined = [this](const collective::Group& group) { OnJoined(group); },
                       // The run that wrote the checkpoint has made these calls already.
                       .on_loaded = [this] { held_logs_.clear(); },
                       .apply_changes = apply_changes_});
}

void Loop::MakePlan() {
  plan_ = feed_->Plan(epochs_, max_steps_);
  plan_.has_epochs = epochs_ != INT64_MAX;
  fruitless_steps_ = FruitlessSteps(plan_.total_steps, feed_->steps_per_epoch());
}

v1::Definition Loop::Definition() const {
  JobFingerprint fingerprint = state_.Describe();
  // The program may have changed the kernels' settings since it made the Run.
  if (numerics_.reproducible) fingerprint.merge(DescribeKernels(numerics_.device));
  fingerprint.insert(options_fingerprint_.begin(), options_fingerprint_.end());
  v1::Definition definition;
  definition.mutable_facts()->insert(fingerprint.begin(), fingerprint.end());
  const bool knows_length = feed_->steps_per_epoch() || plan_.total_steps < INT64_MAX;
  definition.set_total_steps(knows_length ? plan_.total_steps : 0);
  definition.set_micro_batches(batching_.sizes().micro_batches);
  definition.set_global_batch(batching_.global_batch);
  definition.set_recut(batching_.recut);
  definition.set_exchange_version(kExchangeVersion);
  return definition;
}

std::optional<int64_t> Loop::NextEpoch() {
  RefuseIfAbandoned();
  std::optional<int64_t> next;
  if (here_.section() == v1::SECTION_UNSPECIFIED) {
    const Replica::StartingPoint start = replica_->Start(plan_);
    batching_.shuffle_version = start.shuffle_version;
    batching_.origin = start.origin;
    MakePlan();
    next = start.epoch;
  } else if (here_.section() != v1::SECTION_AFTER_STEPS) {
    FailJob("every epoch must run its steps()");
  } else if (!replica_->holds_state() ||
             (!stopped_ && replica_->position().step() < plan_.total_steps)) {
    next = replica_->NextEpoch();
  }
  if (!next || *next > plan_.last_epoch) {
    Finish();
    return std::nullopt;
  }
  here_.set_epoch(*next);
  replica_->BeginEpoch(*next);
  feed_->BeginEpoch(*next);
  EnterSection(v1::SECTION_BEFORE_STEPS, feed_->StepsBeforeEpoch());
  return next;
}

void Loop::LeaveEpochs(bool by_exception) {
  if (by_exception || abandoned_) {
    GiveUp();
    return;
  }
  replica_->LoadRestoredState();
  Finish();
}

void Loop::GiveUp() {
  abandoned_ = true;
  replica_->GiveUp();
}

void Loop::RefuseIfAbandoned() const {
  if (abandoned_) FailJob("the loop cannot go on after an exception has left its steps");
}

void Loop::Finish() {
  SendLogs();
  replica_->Finish();
  here_.set_epoch(replica_->position().epoch());
  EnterSection(v1::SECTION_AFTER_LOOP, replica_->position().step());
}

void Loop::EnterSection(v1::Section section, int64_t step) {
  here_.set_section(section);
  here_.set_step(step);
  const bool in_body = section == v1::SECTION_STEP_BODY;
  here_.set_call(in_body ? static_cast<int32_t>(earlier_passes_.count) * kCallsPerPass : 0);
  log_calls_in_section_ = here_.call();
  state_.AwaitSnapshot();
  BeginActivity(in_body ? v1::ACTIVITY_STEP_BODY : v1::ACTIVITY_USER_CODE);
  if (section != v1::SECTION_AFTER_LOOP) SeedRandom(numerics_.device, SeedOfSection());
}

uint64_t Loop::SeedOfSection() const {
  if (here_.section() == v1::SECTION_STEP_BODY) {
    return SeedFor(batching_.seed, RandomUse::kStepBody, here_.step(), earlier_passes_.count);
  }
  const bool before = here_.section() == v1::SECTION_BEFORE_STEPS;
  return SeedFor(batching_.seed, before ? RandomUse::kBeforeSteps : RandomUse::kAfterSteps,
                 here_.epoch());
}

int64_t Loop::LastStepOfEpoch() const {
  return std::min(feed_->LastStepOfEpoch().value_or(INT64_MAX), plan_.total_steps);
}

void Loop::OpenSteps(std::vector<Pass> passes) {
  if (here_.section() != v1::SECTION_BEFORE_STEPS) {
    FailJob("steps() can be called only once in each epoch");
  }
  if (passes.size() > kMostPasses) {
    FailJob(absl::StrCat("a step has at most ", kMostPasses, " passes"));
  }
  replica_->LoadRestoredState();
  if (step_runner_ == nullptr) {
    step_runner_ = std::make_unique<StepRunner>(model_, *feed_, state_.layout(), batching_.seed,
                                                batching_.global_batch, numerics_);
  }
  step_runner_->SetPasses(std::move(passes));
  if (!step_runner_->is_warm()) {
    step_runner_->WarmUp(replica_->holds_state() ? std::optional(replica_->position().step())
                                                 : std::nullopt);
  }
  SendLogs();
  replica_->BeginSteps();
}

void Loop::OnJoined(const collective::Group& group) {
  step_runner_->JoinGeneration(group);
  if (!warning_of_cut_.empty() && batching_.sizes().CutFor(group.size()) > 1) {
    Warn(std::exchange(warning_of_cut_, ""));
  }
}

std::optional<Step> Loop::NextStep() {
  RefuseIfAbandoned();
  // An exception, as from the loss function, leaves the step half done, whoever catches it.
  absl::Cleanup give_up = [this] { GiveUp(); };
  if (IsInBody()) CommitBody();
  const bool has_step = ReduceNextStep();
  std::move(give_up).Cancel();
  if (!has_step) {
    CloseSteps();
    return std::nullopt;
  }
  EnterSection(v1::SECTION_STEP_BODY, step_.number);
  return step_;
}

bool Loop::ReduceNextStep() {
  const std::vector<Pass>& passes = step_runner_->passes();
  while (const auto requests = replica_->BeginStep([this] { return LastStepOfEpoch(); })) {
    const int64_t number = replica_->position().step() + 1;
    const auto pass = static_cast<size_t>(earlier_passes_.count);
    if (pass >= passes.size()) {
      FailJob(absl::StrCat("the state has had ", pass, " passes of step ", number,
                           ", but this program's steps have only ", passes.size()));
    }
    absl::StatusOr<StepTotals> totals =
        step_runner_->Run(number, pass, replica_->group(), *requests);
    using Agreed = absl::StatusOr<StepRequests>;
    if (!replica_->EndReduction(totals.ok() ? Agreed(totals->requests) : totals.status())) continue;
    const bool is_last = pass + 1 == passes.size();
    if (totals->non_finite || (totals->weight == 0 && is_last)) {
      v1::Event event;
      event.mutable_skipped()->set_reason(fruitless_steps_.OnSkipped(number, *totals));
      CommitStep(std::move(event));
      continue;
    }
    fruitless_steps_.OnPass(number, pass, *totals);
    if (!is_last) {
      ApplyEarlierPass(passes[pass], *totals);
      continue;
    }
    fruitless_steps_.OnBody();
    step_ = {.number = number,
             .loss = totals->loss,
             .metrics = std::move(totals->metrics),
             .weight = totals->weight};
    step_.metrics.insert(earlier_passes_.metrics.begin(), earlier_passes_.metrics.end());
    return true;
  }
  return false;
}

// A pass is committed like a step. So a failure in a later pass undoes no update, and the state
// needs no copy to go back to.
void Loop::ApplyEarlierPass(const Pass& pass, const StepTotals& totals) {
  if (totals.weight > 0) {
    EnterSection(v1::SECTION_STEP_BODY, replica_->position().step() + 1);
    pass.update();
    earlier_passes_.metrics[pass.name] = totals.loss;
    for (const auto& [name, value] : totals.metrics) {
      earlier_passes_.metrics[absl::StrCat(pass.name, "/", name)] = value;
    }
  }
  ++earlier_passes_.count;
  replica_->CommitPass();
  SendLogs();
}

void Loop::CommitBody() {
  v1::Event event;
  v1::StepEvent& step = *event.mutable_step();
  step.set_loss(step_.loss);
  step.set_samples(feed_->SamplesOf(step_.number));
  step.mutable_metrics()->insert(step_.metrics.begin(), step_.metrics.end());
  CommitStep(std::move(event));
  SendLogs();
}

void Loop::CommitStep(v1::Event event) {
  feed_->Commit();
  earlier_passes_ = {};
  replica_->CommitStep(std::move(event));
}

void Loop::LeaveSteps(bool by_exception) {
  // No body is open if the program has caught an exception from its request for the next step.
  if (by_exception || !IsInBody()) {
    GiveUp();
    return;
  }
  CommitBody();
  stopped_ = true;
  CloseSteps();
}

void Loop::LeaveStepsUnapplied() {
  if (abandoned_) return;
  if (IsInBody()) {
    step_runner_->UndoStep();
    held_logs_.clear();
  }
  stopped_ = true;
  CloseSteps();
}

void Loop::CloseSteps() {
  const int64_t step = replica_->holds_state()
                           ? replica_->position().step()
                           : std::min(feed_->LastStepOfEpoch().value_or(0), plan_.total_steps);
  if (!feed_->steps_per_epoch()) fruitless_steps_.OnEpochEnd(step);
  replica_->EndSteps(feed_->SamplesOfEpochUpTo(step));
  EnterSection(v1::SECTION_AFTER_STEPS, step);
}

Scores Loop::Evaluate(DataSource& data, const AnyLossFunction& loss,
                      const EvaluateOptions& options) {
  const Evaluation evaluation{
      model_,         state_.layout(), data,
      loss,           numerics_,       options.batch_size.value_or(batching_.micro_batch),
      batching_.seed, options.name,    here_};
  here_.set_call(here_.call() + 1);
  // What follows an evaluation is rare work, such as saving samples, even within a body.
  const absl::Cleanup resume = [] { BeginActivity(v1::ACTIVITY_USER_CODE); };
  return engine::Evaluate(evaluation, replica_ == nullptr ? nullptr : &replica_->coordinator());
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
  call.mutable_key()->set_call(log_calls_in_section_++);
  call.set_time(UnixSeconds(absl::Now()));
  for (const auto& [name, value] : figures) (*call.mutable_values())[ValidUtf8(name)] = value;
  if (call.ByteSizeLong() > kLogBytes)
    FailJob("log() takes at most 64 KiB of names and figures at a time");
  held_logs_.push_back(call);
  if (here_.section() != v1::SECTION_AFTER_STEPS && here_.section() != v1::SECTION_AFTER_LOOP)
    return;
  SendLogs();
  if (here_.section() == v1::SECTION_AFTER_LOOP) {
    // The program may exit next, so the call has to be recorded first.
    BeginActivity(v1::ACTIVITY_WAITING);
    replica_->coordinator().Await([&](const v1::TrainerOrders& orders) {
      return !orders.leads() || Order(orders.recorded_log()) >= Order(call.key());
    });
    BeginActivity(v1::ACTIVITY_USER_CODE);
  }
}

// What a trainer logs without the job's state is not about the job.
void Loop::SendLogs() {
  for (v1::LogCall& call : std::exchange(held_logs_, {})) {
    if (replica_->holds_state()) replica_->coordinator().ReportLog(std::move(call));
  }
}

void Loop::Warn(const std::string& message) {
  replica_->coordinator().Update([&](v1::TrainerStatus& status) {
    if (status.program_warnings_size() < kProgramWarnings) {
      status.add_program_warnings(ValidUtf8(message.substr(0, kProgramWarningBytes)));
    }
  });
}

bool Loop::IsLeader() const {
  if (here_.section() == v1::SECTION_UNSPECIFIED) {
    FailJob("a job has no leader before its loop; ask within the loop, or use once_per_node");
  }
  return replica_->IsLeader();
}

}  // namespace lockstep::engine
