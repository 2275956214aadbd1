#include "worker/step/step_runner.h"

#include <algorithm>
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

uint64_t HashOfLayout(const NamedTensors& trainable, const std::vector<size_t>& order,
                      const std::vector<std::string>& metrics) {
  Hasher hasher;
  for (const size_t index : order) {
    const auto& [name, parameter] = trainable[index];
    hasher.Add(absl::StrCat(name, TensorSpec(parameter).ToString()));
    if (!parameter.is_contiguous()) hasher.Add(absl::StrJoin(parameter.strides(), ","));
  }
  return ShortHash(hasher.Add(absl::StrJoin(metrics, ",")));
}

}  // namespace

StepRunner::StepRunner(Model& model, DataSource& data, Layout& layout, Batching batching,
                       const Numerics& numerics, int64_t epoch)
    : model_(model),
      data_(data),
      layout_(layout),
      batching_(std::move(batching)),
      numerics_(numerics),
      buffers_(model, layout, numerics.device),
      digester_(numerics.device),
      order_(batching_, epoch),
      shares_memory_(!numerics.uses_streams),
      timer_(numerics.device) {}

void StepRunner::WarmUp(const AnyLossFunction& loss, std::optional<int64_t> steps) {
  model_.Refresh();
  const LoadedBatch input = LoadFirst(batching_.CutOf(0, 1));
  const auto warm_up = [&](AroundForward around) {
    // At the second batch size that it sees, torch.compile makes code for any size, and tunes it
    // for that second one. So a tiny micro-batch goes first, and the real one second.
    if (model_.compiles() && batching_.recut && HasWorker() && input.samples > 2 &&
        batching_.IsWhole(0)) {
      const absl::Cleanup report_again = SuppressFailureReports();
      try {
        DryRun(loss, LoadFirst({.micro_batches = batching_.global_batch / 2}), around);
      } catch (const std::exception&) {
        // The failure is ignored, since the job may never give the model another size.
        if (gradients_ != nullptr) gradients_->Clear();
      }
    }
    DryRun(loss, input, around);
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
  if (model_.compiles()) WarmUpEvaluation(loss, input);
}

// Runs both passes on `input`, and discards the gradients.
void StepRunner::DryRun(const AnyLossFunction& loss, const LoadedBatch& input,
                        AroundForward around) {
  const c10::AutoGradMode with_gradients(true);
  // With a fixed seed, anything that a pass draws once and keeps is the same on every trainer.
  SeedRandom(numerics_.device, SeedFor(batching_.seed, RandomUse::kMicroBatch, 0));
  LossResult result;
  around([&] { result = Forward(loss, input, numerics_); });
  if (gradients_ == nullptr) {
    for (const auto& [name, value] : result.metrics) metrics_.push_back(name);
  }
  model_.Refresh();
  PrepareGradients();
  gradients_->Backward(result.value, 1.0);
  gradients_->Clear();
  model_.Refresh();
}

void StepRunner::WarmUpEvaluation(const AnyLossFunction& loss, const LoadedBatch& input) {
  const c10::NoGradGuard no_grad;
  const absl::Cleanup restore_mode = model_.EnterEvalMode();
  const absl::Cleanup report_again = SuppressFailureReports();
  buffers_.Remember();
  try {
    Forward(loss, input, numerics_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // This loss function is for training only.
  }
  model_.Refresh();
  buffers_.Restore();
}

// Loads the smallest micro-batch of the epoch's first step.
LoadedBatch StepRunner::LoadFirst(StepCut cut) {
  std::optional selection(
      order_.MicroBatch(0, cut, batching_.IsWhole(0) ? cut.micro_batches - 1 : 0));
  return data_
      .Open([selection = std::move(selection)]() mutable {
        return std::exchange(selection, std::nullopt);
      })
      ->Next();
}

void StepRunner::JoinGeneration(const collective::Group& group) {
  rank_ = group.rank();
  shares_memory_ = group.connection().shares_memory;
  balancer_ = MicroBatchBalancer(batching_.sizes().CutFor(group.size()), group.size());
  short_step_assignment_ = Assignment::Even(
      batching_.CutOf(batching_.steps_per_epoch() - 1, group.size()).micro_batches, group.size());
  micro_batch_seconds_ = 0;
  tail_packer_.reset();
  NoteShare(balancer_.assignment().ShareOf(rank_).size(), 0);
  ClearTimeline();
}

// The program may have changed the model in any way since the last step.
void StepRunner::RelearnLayoutIfStale(const AnyLossFunction& loss, int64_t step) {
  model_.Refresh();
  for (const NamedTensors* list : {&model_.tensors().parameters, &model_.tensors().buffers}) {
    for (const auto& [name, tensor] : *list) RequireOnDevice(name, tensor, numerics_.device);
  }
  if (layout_.Fits(model_.tensors())) return;
  // Every trainer gets here in the same step, and learns the same from the same micro-batch. Only
  // the order of the gradients could differ, so that stays as it is.
  ABSL_VLOG(1) << "rank " << rank_ << ": the model's structure has changed before step " << step;
  batches_.reset();
  cursor_ = {};
  PrepareGradients();
  gradients_->Clear();
  const LoadedBatch input = LoadFirst(batching_.CutOf(0, 1));
  const auto pass = [&](AroundForward around) { DryRun(loss, input, around); };
  layout_.LearnWrites(LearnWrites(model_, numerics_.device, step == 1, pass), model_.tensors());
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
    tail_packer_ = std::make_unique<TailPacker>(metrics_, std::ssize(trainable),
                                                balancer_.assignment().trainers(), packed_buffers_,
                                                numerics_.device);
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

StepRunner::Work StepRunner::WorkOf(int64_t offset) const {
  return {batching_.CutOf(offset, balancer_.assignment().trainers()),
          AssignmentOf(offset).ShareOf(rank_)};
}

bool StepRunner::Seek(int64_t step) {
  const int64_t steps = batching_.steps_per_epoch();
  const int64_t epoch = (step - 1) / steps;
  const Cursor cursor{.whole_step = WorkOf(0), .last_step = WorkOf(steps - 1), .step = step};
  if (order_.epoch() == epoch && cursor == cursor_) return false;
  batches_.reset();
  if (order_.epoch() != epoch) order_ = EpochOrder(batching_, epoch);
  cursor_ = cursor;

  // The sampler runs through this trainer's micro-batches from `step` to the end of the epoch.
  batches_ = data_.Open([steps, order = order_, cursor, offset = ((step - 1) % steps) - 1,
                         left = Work{}]() mutable -> std::optional<BatchIndices> {
    while (left.share.empty()) {
      if (++offset >= steps) return std::nullopt;
      left = offset + 1 < steps ? cursor.whole_step : cursor.last_step;
      // An epoch may have billions of steps, so a trainer without a share skips to the last one.
      if (left.share.empty()) offset = std::max(offset, steps - 2);
    }
    return order.MicroBatch(offset, left.cut, left.share.begin++);
  });
  return true;
}

absl::StatusOr<StepTotals> StepRunner::Run(int64_t step, const AnyLossFunction& loss,
                                           collective::Group& group, StepRequests requests) {
  ABSL_CHECK(rank_ == group.rank() && balancer_.assignment().trainers() == group.size())
      << "JoinGeneration() was not called with this group";
  NoteStep(step);
  BeginActivity(v1::ACTIVITY_LOADING);
  RelearnLayoutIfStale(loss, step);
  const bool cold = Seek(step);
  buffers_.Remember();
  PrepareGradients();
  RankReport report{.rank = rank_,
                    .requests = requests,
                    .micro_batch_seconds = micro_batch_seconds_,
                    .layout = layout_hash_};
  std::optional<SpotCheck> spot_check;
  if (group.size() > 1) {
    BeginActivity(v1::ACTIVITY_COMPARING);
    report.spot_check =
        digester_.Digest(spot_check.emplace(model_.tensors().parameters, step).bytes);
    BeginActivity(v1::ACTIVITY_LOADING);
  }
  if (const absl::Status status = Reduce(step, loss, group, report); !status.ok()) {
    cursor_ = {};
    last_step_failed_ = true;
    return status;
  }
  StepTotals totals = tail_packer_->Read();
  if (totals.layouts_differ) {
    return absl::DataLossError(
        "the names, shapes or types of their trainable parameters, or in their metrics");
  }
  if (spot_check && totals.parameters_differ) return absl::DataLossError(spot_check->subject);
  if (!requests.interrupt || !totals.requests.interrupt) ++cursor_.step;
  if (totals.requests.interrupt) {
    gradients_->Clear();
    return totals;
  }
  if (totals.bad_weight) {
    ABSL_VLOG(1) << "rank " << rank_ << ": step " << step
                 << " is computed again, since a weight on the device was not positive";
    check_weights_until_ = step + kWeightCheckSteps;
    return Run(step, loss, group, requests);
  }
  const int64_t offset = (step - 1) % batching_.steps_per_epoch();
  Rebalance(totals, /*typical=*/!cold && batching_.IsWhole(offset));
  if (totals.non_finite || totals.weight == 0) {
    gradients_->Clear();
  } else {
    if (std::ranges::count(totals.used, true) == 0) {
      FailJob(absl::StrCat("the loss of step ", step,
                           " depends on no trainable parameter of the model; do not detach it"));
    }
    const auto samples = static_cast<double>(batching_.StepSize(offset));
    gradients_->Publish(totals.used, samples / totals.weight, totals.sparse_dims);
    buffers_.Unpack(totals.buffers);
  }
  return totals;
}

void StepRunner::UndoStep() {
  model_.Refresh();
  buffers_.Restore();
}

// Times the step that has just ended, for the next step's report, and gives the balancer the
// timings that this step's reduction has brought. A step that is not `typical` is not timed.
void StepRunner::Rebalance(const StepTotals& totals, bool typical) {
  NoteDeviceLag(timer_.lag());
  const int64_t share = balancer_.assignment().ShareOf(rank_).size();
  micro_batch_seconds_ = typical && share > 0 ? absl::ToDoubleSeconds(timer_.elapsed() / share) : 0;
  balancer_.Learn(totals.timings);
  NoteShare(balancer_.assignment().ShareOf(rank_).size(), balancer_.SpeedOf(rank_));
}

absl::Status StepRunner::Reduce(int64_t step, const AnyLossFunction& loss, collective::Group& group,
                                const RankReport& report) {
  const c10::AutoGradMode with_gradients(true);
  const int64_t offset = (step - 1) % batching_.steps_per_epoch();
  const Reducer::Context context{*gradients_,          *tail_packer_, group,
                                 AssignmentOf(offset), report,        numerics_.bf16_gradients};
  ABSL_CHECK_EQ(context.assignment.micro_batches(),
                batching_.CutOf(offset, group.size()).micro_batches)
      << "the assignment does not cover the step's micro-batches";
  const auto reducer =
      numerics_.reproducible ? MakeTreeReducer(context) : MakeOverlappingReducer(context);
  gradients_->Clear();
  tail_packer_->Clear();

  const Share share = context.assignment.ShareOf(rank_);
  timer_.Start();
  for (int64_t index = share.begin; index < share.end; ++index) {
    RETURN_IF_ERROR(group.status());
    if (report.requests.interrupt) {
      reducer->EndMicroBatch(index);
      continue;
    }
    BeginActivity(v1::ACTIVITY_LOADING);
    const LoadedBatch input = batches_->Next();
    SeedRandom(numerics_.device, SeedFor(batching_.seed, RandomUse::kMicroBatch, step, index));
    BeginActivity(v1::ACTIVITY_FORWARD);
    const LossResult result = Forward(loss, input, numerics_);
    BeginActivity(v1::ACTIVITY_BACKWARD);
    Accumulate(step, index, result, *reducer);
    gradients_->ResetGradFields();
    // The buffers are restored only after the backward pass, in which activation checkpointing runs
    // layers again.
    model_.Refresh();
    buffers_.CheckOtherParameters();
    CheckFrozenParameters();
    if (index == 0) tail_packer_->SetBuffers(buffers_.Pack());
    buffers_.Restore();
    reducer->EndMicroBatch(index);
  }
  timer_.Stop();
  BeginActivity(v1::ACTIVITY_REDUCING);
  RETURN_IF_ERROR(reducer->Finish());
  tail_packer_->Download(gradients_->tail());
  if (numerics_.uses_streams) {
    BeginActivity(v1::ACTIVITY_LOADING);
    batches_->Prefetch();
    BeginActivity(v1::ACTIVITY_REDUCING);
  }
  return group.Wait();
}

void StepRunner::Accumulate(int64_t step, int64_t micro_batch, const LossResult& result,
                            Reducer& reducer) {
  // The true divisor, the sum of all weights, is not known yet. The sample count is, and is usually
  // the same, which saves a pass over the gradients after the reduction.
  const auto samples =
      static_cast<double>(batching_.StepSize((step - 1) % batching_.steps_per_epoch()));
  if (result.weight) {
    if (*result.weight == 0) return;
    tail_packer_->Add(result, *result.weight);
    reducer.Backward(micro_batch, result.value, *result.weight / samples);
    return;
  }
  // The arithmetic is the same whether or not the weight is read, so the bits are too.
  const at::Tensor& weight = result.tensor_weight;
  if (step <= check_weights_until_ && CheckedWeight(weight.item<double>()) == 0) return;
  tail_packer_->Add(result, weight);
  reducer.Backward(micro_batch, result.value, weight.div(samples));
}

}  // namespace lockstep::engine
