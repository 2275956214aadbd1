#include "worker/step/step_runner.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/log/absl_check.h>
#include <absl/log/absl_log.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <c10/core/GradMode.h>

#include "common/base/status.h"
#include "worker/rpc/coordinator_client.h"
#include "worker/runtime/activity.h"
#include "worker/runtime/failure.h"
#include "worker/runtime/random.h"

namespace lockstep::engine {

namespace {

// After a weight of 0, this many steps read their weights before the backward pass. A job that
// often has such a micro-batch would otherwise compute most steps twice.
constexpr int64_t kWeightCheckSteps = 100;
// The check that features repeat themselves waits for the device, so it is rare.
constexpr int64_t kStepsBetweenChecksOfFeatures = 100;

uint64_t HashOfLayout(const NamedTensors& trainable, const std::vector<size_t>& order,
                      const std::vector<std::vector<std::string>>& metrics) {
  Hasher hasher;
  for (const size_t index : order) {
    const auto& [name, parameter] = trainable[index];
    hasher.Add(absl::StrCat(name, TensorSpec(parameter).ToString()));
    if (!parameter.is_contiguous()) hasher.Add(absl::StrJoin(parameter.strides(), ","));
  }
  for (const std::vector<std::string>& names : metrics) hasher.Add(absl::StrJoin(names, ","));
  return ShortHash(hasher);
}

}  // namespace

StepRunner::StepRunner(Model& model, Feed& feed, Layout& layout, int64_t seed, int64_t global_batch,
                       const Numerics& numerics)
    : model_(model),
      feed_(feed),
      layout_(layout),
      seed_(seed),
      global_batch_(global_batch),
      numerics_(numerics),
      buffers_(model, layout, numerics.device),
      digester_(numerics.device),
      shares_memory_(!numerics.uses_streams),
      timer_(numerics.device) {}

void StepRunner::SetPasses(std::vector<Pass> passes) {
  if (passes.size() != passes_.size()) metrics_.clear();
  passes_ = std::move(passes);
}

void StepRunner::WarmUp(std::optional<int64_t> steps) {
  model_.Refresh();
  const LoadedBatch input = feed_.LoadForWarmUp();
  const auto warm_up = [&](AroundForward around) {
    // At the second batch size that it sees, torch.compile makes code for any size, and tunes it
    // for that second one. So a tiny micro-batch goes first, and the real one second.
    if (model_.compiles() && HasWorker()) {
      const absl::Cleanup report_again = SuppressFailureReports();
      try {
        if (const auto tiny = feed_.LoadTinyForWarmUp()) DryRun(*tiny, around);
      } catch (const std::exception&) {
        // The failure is ignored, since the job may never give the model another size.
        if (gradients_ != nullptr) gradients_->Clear();
      }
    }
    DryRun(input, around);
  };
  if (steps) {
    layout_.LearnWrites(LearnWrites(model_, numerics_.device, *steps == 0, warm_up),
                        model_.tensors());
    std::vector<std::string> reached;
    const NamedTensors trainable = Trainable();
    for (const size_t index : gradients_->ready_order()) reached.push_back(trainable[index].first);
    layout_.LearnOrder(std::move(reached));
  } else {
    buffers_.Remember();
    warm_up([](absl::FunctionRef<void()> forward) { forward(); });
    buffers_.Restore();
  }
  if (model_.compiles()) WarmUpEvaluation(input);
}

// Runs every pass on `input`, and discards the gradients.
void StepRunner::DryRun(const LoadedBatch& input, AroundForward around) {
  const c10::AutoGradMode with_gradients(true);
  for (size_t pass = 0; pass < passes_.size(); ++pass) {
    // With a fixed seed, anything that a pass draws once and keeps is the same on every trainer.
    SeedRandom(numerics_.device, SeedFor(seed_, RandomUse::kMicroBatch, 0));
    const NamedTensors trainable = Trainable();
    LossResult result;
    around([&] { result = ForwardAlone(passes_[pass], input); });
    if (passes_.size() > 1) {
      for (const auto& [name, parameter] : trainable) parameter.requires_grad_(true);
    }
    if (metrics_.size() == pass) {
      const auto names = std::views::keys(result.metrics);
      metrics_.emplace_back(names.begin(), names.end());
      tail_packer_.reset();
    }
    model_.Refresh();
    PrepareGradients();
    gradients_->Backward(result.objective, 1.0);
    gradients_->Clear();
    model_.Refresh();
  }
}

// Computes a pass's loss without the other trainers. A loss over features gets as many as in a
// whole step, since it may rely on their number.
LossResult StepRunner::ForwardAlone(const Pass& pass, const LoadedBatch& input) const {
  if (!pass.features) return Forward(pass.loss, input, numerics_);
  const Features features = Encode(pass.features, input, numerics_);
  return GlobalLoss(pass.loss, RepeatFeatures(features, global_batch_), numerics_)
      .Through(features, 0);
}

void StepRunner::WarmUpEvaluation(const LoadedBatch& input) {
  const c10::NoGradGuard no_grad;
  const absl::Cleanup restore_mode = model_.EnterEvalMode();
  const absl::Cleanup report_again = SuppressFailureReports();
  buffers_.Remember();
  try {
    ForwardAlone(passes_.back(), input);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // This loss function is for training only.
  }
  model_.Refresh();
  buffers_.Restore();
}

void StepRunner::JoinGeneration(const collective::Group& group) {
  rank_ = group.rank();
  trainers_ = group.size();
  shares_memory_ = group.connection().shares_memory;
  earlier_pass_.reset();
  micro_batch_seconds_ = 0;
  tail_packer_.reset();
  feed_.JoinGeneration(rank_, trainers_);
  ClearTimeline();
}

// The program may have changed the model in any way since the last pass.
void StepRunner::RelearnLayoutIfStale(bool untrained) {
  model_.Refresh();
  for (const NamedTensors* list : {&model_.tensors().parameters, &model_.tensors().buffers}) {
    for (const auto& [name, tensor] : *list) RequireOnDevice(name, tensor, numerics_.device);
  }
  if (layout_.Fits(model_.tensors())) return;
  // Every trainer gets here in the same step, and learns the same from the same micro-batch. Only
  // the order of the gradients could differ, so that stays as it is.
  ABSL_VLOG(1) << "rank " << rank_ << ": the model's structure has changed";
  PrepareGradients();
  gradients_->Clear();
  const LoadedBatch input = feed_.LoadForWarmUp();
  const auto trial = [&](AroundForward around) { DryRun(input, around); };
  layout_.LearnWrites(LearnWrites(model_, numerics_.device, untrained, trial), model_.tensors());
}

NamedTensors StepRunner::Trainable() const {
  NamedTensors trainable = model_.tensors().parameters;
  std::erase_if(trainable, [](const auto& named) { return !named.second.requires_grad(); });
  return trainable;
}

void StepRunner::CheckFrozenParameters() const {
  for (const at::Tensor& parameter : frozen_) {
    if (!parameter.grad().defined()) continue;
    FailJob(
        absl::StrCat("the parameter ", NameOf(model_.tensors().parameters, parameter),
                     " got a gradient, but was frozen when the step began; let the loss function "
                     "leave requires_grad true on all that it trains"));
  }
}

// Rebuilds the gradients and the tail packer if the group, the layout or the model's parameters
// have changed.
void StepRunner::PrepareGradients() {
  std::vector<at::Tensor> trainable;
  frozen_.clear();
  for (const auto& [name, parameter] : model_.tensors().parameters) {
    (parameter.requires_grad() ? trainable : frozen_).push_back(parameter);
  }
  for (const at::Tensor& parameter : frozen_) parameter.mutable_grad().reset();
  if (gradients_ != nullptr && !gradients_->Matches(trainable)) {
    gradients_->Clear();
    gradients_.reset();
  }
  if (tail_packer_ == nullptr || gradients_ == nullptr || layout_revision_ != layout_.revision() ||
      packed_buffers_ != buffers_.packed_size()) {
    layout_revision_ = layout_.revision();
    packed_buffers_ = buffers_.packed_size();
    tail_packer_ = std::make_unique<TailPacker>(std::ranges::max(metrics_, {}, std::ranges::size),
                                                std::ssize(trainable), trainers_, packed_buffers_,
                                                numerics_.device, feed_.receipts());
    const NamedTensors named = Trainable();
    Gradients::Storage storage{
        .flat = !shares_memory_, .tail_size = tail_packer_->size(), .order = layout_.Sort(named)};
    layout_hash_ = HashOfLayout(named, storage.order, metrics_);
    if (gradients_ == nullptr) {
      gradients_ =
          std::make_unique<Gradients>(std::move(trainable), numerics_.device, std::move(storage));
    } else {
      gradients_->Reconfigure(std::move(storage));
    }
  }
  // This is not done at the failure itself, because dropping tensors can wait for Python's GIL, and
  // forming the next group must not.
  if (!std::exchange(last_step_failed_, false)) return;
  if (numerics_.uses_streams) {
    gradients_->ZeroBuckets();  // The failed group had stopped writing before this one formed.
  } else {
    gradients_->Reallocate();
  }
}

absl::StatusOr<StepTotals> StepRunner::Run(int64_t step, size_t pass, collective::Group& group,
                                           StepRequests requests) {
  ABSL_CHECK(rank_ == group.rank() && trainers_ == group.size())
      << "JoinGeneration() was not called with this group";
  NoteStep(step);
  BeginActivity(v1::ACTIVITY_LOADING);
  RelearnLayoutIfStale(/*untrained=*/step == 1 && pass == 0);
  Work work = Begin(step, pass);
  buffers_.Remember();
  PrepareGradients();
  tail_packer_->Expect(metrics_[pass]);
  RankReport report{.rank = rank_,
                    .requests = requests,
                    .micro_batch_seconds = micro_batch_seconds_,
                    .layout = layout_hash_ + pass};
  std::optional<SpotCheck> spot_check;
  if (group.size() > 1) {
    BeginActivity(v1::ACTIVITY_COMPARING);
    report.spot_check =
        digester_.Digest(spot_check.emplace(model_.tensors().parameters, step).bytes);
    BeginActivity(v1::ACTIVITY_LOADING);
  }
  if (const absl::Status status = Reduce(work, group, report); !status.ok()) {
    last_step_failed_ = true;
    return status;
  }
  StepTotals totals = tail_packer_->Read();
  if (totals.layouts_differ) {
    return absl::DataLossError(
        "the names, shapes or types of their trainable parameters, or in their metrics");
  }
  if (spot_check && totals.parameters_differ) return absl::DataLossError(spot_check->subject);
  if (totals.requests.interrupt) {
    gradients_->Clear();
    return totals;
  }
  if (totals.bad_weight) {
    ABSL_VLOG(1) << "rank " << rank_ << ": step " << step
                 << " is computed again, since a weight on the device was not positive";
    check_weights_until_ = step + kWeightCheckSteps;
  }
  if (totals.bad_weight || !feed_.OnReduced(step, totals)) return Run(step, pass, group, requests);
  Publish(work, totals);
  if (pass + 1 < passes_.size()) {
    earlier_pass_ = std::move(work);
    return totals;
  }
  // The next step's reduction takes this timing to the other trainers.
  NoteDeviceLag(timer_.lag());
  // With features, a micro-batch's cost depends on its place in the share.
  const bool timed = work.plan.typical && !work.share.empty() && !passes_[pass].features;
  micro_batch_seconds_ =
      timed ? static_cast<float>(absl::ToDoubleSeconds(timer_.elapsed() / work.share.size())) : 0;
  return totals;
}

StepRunner::Work StepRunner::Begin(int64_t step, size_t pass) {
  std::optional<Work> work = std::exchange(earlier_pass_, std::nullopt);
  if (!work || work->step != step) {
    work = {.step = step, .plan = feed_.Seek(step)};
    work->share = work->plan.assignment.ShareOf(rank_);
  }
  work->pass = pass;
  return *std::move(work);
}

void StepRunner::Publish(const Work& work, StepTotals& totals) {
  if (totals.non_finite && passes_[work.pass].scaled) {
    totals.non_finite = false;
    totals.overflowed = true;
  }
  if (totals.non_finite || totals.weight == 0) {
    gradients_->Clear();
    return;
  }
  if (std::ranges::count(totals.used, true) == 0) {
    const Pass& pass = passes_[work.pass];
    FailJob(absl::StrCat(
        "the loss of ", pass.update ? absl::StrCat("the pass '", pass.name, "' in ") : "", "step ",
        work.step, " depends on no trainable parameter of the model; do not detach it",
        pass.update ? ", or give it the weight 0 to leave the pass out" : ""));
  }
  const auto samples = static_cast<double>(work.plan.samples);
  gradients_->Publish(totals.used, samples / totals.weight, totals.sparse_dims);
  buffers_.Unpack(totals.buffers);
}

void StepRunner::UndoStep() {
  model_.Refresh();
  buffers_.Restore();
}

// The micro-batches of a share must first be asked for in order.
LoadedBatch StepRunner::Load(Work& work, int64_t micro_batch) {
  const auto own = static_cast<size_t>(micro_batch - work.share.begin);
  if (own < work.kept.size()) return work.kept[own];
  BeginActivity(v1::ACTIVITY_LOADING);
  LoadedBatch input = feed_.Next();
  if (passes_.size() > 1 || passes_[0].features) work.kept.push_back(input);
  return input;
}

void StepRunner::SeedMicroBatch(const Work& work, int64_t micro_batch) const {
  const auto pass = static_cast<int64_t>(work.pass << 32U);
  SeedRandom(numerics_.device,
             SeedFor(seed_, RandomUse::kMicroBatch, work.step, pass + micro_batch));
}

absl::Status StepRunner::Reduce(Work& work, collective::Group& group, const RankReport& report) {
  const c10::AutoGradMode with_gradients(true);
  const Reducer::Context context{*gradients_,          *tail_packer_, group,
                                 work.plan.assignment, report,        numerics_.bf16_gradients};
  ABSL_CHECK_EQ(context.assignment.micro_batches(), work.plan.cut.micro_batches)
      << "the assignment does not cover the step's micro-batches";
  const auto reducer =
      numerics_.reproducible ? MakeTreeReducer(context) : MakeOverlappingReducer(context);
  gradients_->Clear();
  tail_packer_->Clear();

  const bool interrupts = report.requests.interrupt;
  RETURN_IF_ERROR(group.status());
  Gathered gathered;
  if (passes_[work.pass].features) {
    ASSIGN_OR_RETURN(gathered, Gather(work, group, interrupts));
  }
  timer_.Start();
  for (int64_t index = work.share.begin; index < work.share.end; ++index) {
    if (!interrupts) Compute(work, index, gathered, *reducer);
    reducer->EndMicroBatch(index);
    RETURN_IF_ERROR(group.status());
  }
  timer_.Stop();
  BeginActivity(v1::ACTIVITY_REDUCING);
  RETURN_IF_ERROR(reducer->Finish());
  tail_packer_->Download(gradients_->tail());
  if (numerics_.uses_streams) {
    BeginActivity(v1::ACTIVITY_LOADING);
    feed_.Prefetch();
    BeginActivity(v1::ACTIVITY_REDUCING);
  }
  return group.Wait();
}

// Encodes the share, gathers the step's features, and computes the loss over them. There is no loss
// if some micro-batch is missing, and the reduction will then show why.
//
// The first micro-batch is encoded last, and keeps its graph. The others are encoded again for
// their backward passes, so that one graph at a time is in memory. They do have gradients enabled
// here, since some modules would otherwise choose other kernels.
absl::StatusOr<StepRunner::Gathered> StepRunner::Gather(Work& work, collective::Group& group,
                                                        bool interrupts) {
  const Pass& pass = passes_[work.pass];
  std::vector<Features> share(work.share.size());
  for (int64_t index = work.share.begin; index < work.share.end && !interrupts; ++index) {
    Load(work, index);
  }
  for (auto own = std::ssize(work.kept) - 1; own >= 0 && !interrupts; --own) {
    if (work.kept[own].samples == 0) continue;
    SeedMicroBatch(work, work.share.begin + own);
    BeginActivity(v1::ACTIVITY_FORWARD);
    share[own] = Encode(pass.features, work.kept[own], numerics_);
    if (own == 0) break;
    for (at::Tensor& feature : share[own]) feature = feature.detach().clone();
    UndoStep();
  }
  BeginActivity(v1::ACTIVITY_REDUCING);
  absl::StatusOr<std::optional<StepFeatures>> step = GatherFeatures(share, work.plan, group);
  if (!step.ok() || !step->has_value()) {
    UndoStep();
    RETURN_IF_ERROR(step.status());
    return Gathered();
  }
  SeedRandom(numerics_.device, SeedFor(seed_, RandomUse::kGlobalLoss, work.step));
  BeginActivity(v1::ACTIVITY_FORWARD);
  Gathered gathered{.loss = GlobalLoss(pass.loss, **std::move(step), numerics_),
                    .first = std::move(share[0])};
  // What the loss gives to the parameters directly counts once, with micro-batch 0.
  if (work.share.begin > 0) gradients_->ResetGradFields();
  return gathered;
}

// Runs one micro-batch forward and backward, and puts the buffers back.
void StepRunner::Compute(Work& work, int64_t micro_batch, Gathered& gathered, Reducer& reducer) {
  const Pass& pass = passes_[work.pass];
  const LoadedBatch input = Load(work, micro_batch);
  if (feed_.receipts() > 0) tail_packer_->SetReceipt(micro_batch, {input.samples, input.next});
  if (input.samples == 0 || (pass.features && !gathered.loss)) return;
  SeedMicroBatch(work, micro_batch);
  BeginActivity(v1::ACTIVITY_FORWARD);
  const LossResult result = gathered.loss
                                ? ForwardAgain(work, micro_batch, *gathered.loss, gathered.first)
                                : Forward(pass.loss, input, numerics_);
  BeginActivity(v1::ACTIVITY_BACKWARD);
  Accumulate(work, micro_batch, result, reducer);
  gradients_->ResetGradFields();
  // A GAN's loss functions often freeze each other's network, and leave it so.
  if (passes_.size() > 1) gradients_->Unfreeze();
  // The buffers are restored only after the backward pass, in which activation checkpointing runs
  // layers again.
  model_.Refresh();
  buffers_.CheckOtherParameters();
  CheckFrozenParameters();
  if (micro_batch == 0) tail_packer_->SetBuffers(buffers_.Pack());
  buffers_.Restore();
}

// Returns the global loss as a function of one micro-batch. `first` is used up by the share's
// first.
LossResult StepRunner::ForwardAgain(const Work& work, int64_t micro_batch, const GlobalLoss& loss,
                                    Features& first) {
  const int64_t own = micro_batch - work.share.begin;
  const Features features = own == 0
                                ? std::exchange(first, {})
                                : Encode(passes_[work.pass].features, work.kept[own], numerics_);
  if (own > 0 && work.step >= next_check_of_features_) {
    loss.RequireAsGathered(features, own);
    next_check_of_features_ = work.step + kStepsBetweenChecksOfFeatures;
  }
  // What the backward pass draws must not depend on whether the forward pass has just run.
  SeedRandom(numerics_.device, SeedFor(seed_, RandomUse::kGlobalLoss, work.step, 1 + micro_batch));
  return loss.Through(features, own);
}

void StepRunner::Accumulate(const Work& work, int64_t micro_batch, const LossResult& result,
                            Reducer& reducer) {
  // The true divisor, the sum of all weights, is not known yet. The sample count is, and is usually
  // the same, which saves a pass over the gradients after the reduction.
  const auto samples = static_cast<double>(work.plan.samples);
  // All micro-batches have the same global loss, which is counted once.
  const bool counts = micro_batch == 0 || !passes_[work.pass].features;
  if (result.weight) {
    if (*result.weight == 0) return;
    if (counts) tail_packer_->Add(result, *result.weight);
    reducer.Backward(micro_batch, result.objective, *result.weight / samples);
    return;
  }
  // The arithmetic is the same whether or not the weight is read, so the bits are too.
  const at::Tensor& weight = result.tensor_weight;
  if (work.step <= check_weights_until_ && CheckedWeight(weight.item<double>()) == 0) return;
  if (counts) tail_packer_->Add(result, weight);
  reducer.Backward(micro_batch, result.objective, weight.div(samples));
}

}  // namespace lockstep::engine
