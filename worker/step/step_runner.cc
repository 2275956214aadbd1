#include "worker/step/step_runner.h"

#include <algorithm>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <c10/core/GradMode.h>

#include "common/base/status.h"
#include "worker/rpc/coordinator_client.h"

namespace lockstep::engine {

namespace {

// After a weight of 0, this many steps read their weights at once. A job that often has such a
// micro-batch would otherwise compute most steps twice.
constexpr int64_t kWarySteps = 100;

uint64_t HashOfLayout(const NamedTensors& trainable, const std::vector<size_t>& order,
                      const std::vector<std::string>& metrics) {
  Hasher hasher;
  for (const size_t index : order) {
    const auto& [name, parameter] = trainable[index];
    hasher.Add(absl::StrCat(name, Form(parameter).ToString()));
    if (!parameter.is_contiguous()) hasher.Add(absl::StrJoin(parameter.strides(), ","));
  }
  return ShortHash(hasher.Add(absl::StrJoin(metrics, ",")));
}

}  // namespace

StepRunner::StepRunner(Model& model, Source& data, Layout& layout, Batching batching,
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

void StepRunner::WarmUp(const LossOf& loss, std::optional<int64_t> steps) {
  model_.Refresh();
  const Loaded input = LoadFirst(batching_.CutOf(0, 1));
  const auto warm_up = [&](AroundForward around) {
    // At the second size that it sees, the compiler makes code for any, and tunes it for that one.
    if (model_.compiles() && batching_.recut && HasWorker() && input.samples > 2 &&
        batching_.IsWhole(0)) {
      const absl::Cleanup report_again = KeepRefusalsHere();
      try {
        Rehearse(loss, LoadFirst({.count = batching_.global_batch / 2}), around);
      } catch (const std::exception&) {
        // The model may never be given another size.
        if (gradients_ != nullptr) gradients_->Clear();
      }
    }
    Rehearse(loss, input, around);
  };
  if (steps) {
    layout_.LearnWrites(LearnWrites(model_, numerics_.device, *steps == 0, warm_up),
                        model_.tensors());
    std::vector<std::string> reached;
    const NamedTensors trainable = Trainable();
    for (const size_t index : gradients_->arrivals()) reached.push_back(trainable[index].first);
    layout_.LearnOrder(std::move(reached));
  } else {
    buffers_.Remember();
    warm_up([](absl::FunctionRef<void()> forward) { forward(); });
    buffers_.Restore();
  }
  if (model_.compiles()) WarmUpEvaluation(loss, input);
}

void StepRunner::Rehearse(const LossOf& loss, const Loaded& input, AroundForward around) {
  const c10::AutoGradMode with_gradients(true);
  // What a pass draws once and keeps is then the same on every trainer.
  SeedRandom(numerics_.device, SeedFor(batching_.seed, RandomUse::kMicroBatch, 0));
  LossResult result;
  around([&] { result = Forward(loss, input, numerics_); });
  if (gradients_ == nullptr) {
    for (const auto& [name, value] : result.metrics) metrics_.push_back(name);
  }
  model_.Refresh();
  FitGradients();
  gradients_->Backward(result.value, 1.0);
  gradients_->Clear();
  model_.Refresh();
}

void StepRunner::WarmUpEvaluation(const LossOf& loss, const Loaded& input) {
  const c10::NoGradGuard no_grad;
  const absl::Cleanup restore_mode = model_.EnterEvalMode();
  const absl::Cleanup report_again = KeepRefusalsHere();
  buffers_.Remember();
  try {
    Forward(loss, input, numerics_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // This loss function is for training only.
  }
  model_.Refresh();
  buffers_.Restore();
}

// The smallest micro-batch of the epoch's first step.
Loaded StepRunner::LoadFirst(Cut cut) {
  std::optional picks(order_.MicroBatch(0, cut, batching_.IsWhole(0) ? cut.count - 1 : 0));
  return data_
      .Open([picks = std::move(picks)]() mutable { return std::exchange(picks, std::nullopt); })
      ->Next();
}

void StepRunner::TakeSeat(const collective::Group& group) {
  rank_ = group.rank();
  shares_memory_ = group.connection().shares_memory;
  balancer_ = MicroBatchBalancer(batching_.sizes().CutFor(group.size()), group.size());
  short_deal_ = Deal::Even(batching_.CutOf(batching_.steps_per_epoch() - 1, group.size()).count,
                           group.size());
  pace_ = 0;
  tally_.reset();
  NoteShare(balancer_.deal().of(rank_).size(), 0);
  ClearTimeline();
}

// The program may have done anything to the model since the last step.
void StepRunner::FollowModel(const LossOf& loss, int64_t step) {
  model_.Refresh();
  for (const NamedTensors* list : {&model_.tensors().parameters, &model_.tensors().buffers}) {
    for (const auto& [name, tensor] : *list) RequireOnDevice(name, tensor, numerics_.device);
  }
  if (layout_.Fits(model_.tensors())) return;
  // Every trainer gets here in the same step, and learns the same from the same micro-batch. Only
  // the order of the gradients could differ, so that stays as it is.
  feed_.reset();
  cursor_ = {};
  FitGradients();
  gradients_->Clear();
  const Loaded input = LoadFirst(batching_.CutOf(0, 1));
  const auto pass = [&](AroundForward around) { Rehearse(loss, input, around); };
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

// Follows the group, the layout and the model's parameters.
void StepRunner::FitGradients() {
  std::vector<at::Tensor> trainable;
  frozen_.clear();
  for (const auto& [name, parameter] : model_.tensors().parameters) {
    (parameter.requires_grad() ? trainable : frozen_).push_back(parameter);
  }
  for (const at::Tensor& parameter : frozen_) parameter.mutable_grad().reset();
  if (gradients_ != nullptr && !gradients_->IsFor(trainable)) {
    gradients_->Clear();
    gradients_.reset();
  }
  if (tally_ == nullptr || gradients_ == nullptr || layout_revision_ != layout_.revision() ||
      packed_buffers_ != buffers_.packed_size()) {
    layout_revision_ = layout_.revision();
    packed_buffers_ = buffers_.packed_size();
    tally_ = std::make_unique<Tally>(metrics_, std::ssize(trainable), balancer_.deal().trainers(),
                                     packed_buffers_, numerics_.device);
    const NamedTensors named = Trainable();
    Gradients::Storage storage{
        .flat = !shares_memory_, .tail_size = tally_->size(), .order = layout_.Sort(named)};
    layout_hash_ = HashOfLayout(named, storage.order, metrics_);
    if (gradients_ == nullptr) {
      gradients_ =
          std::make_unique<Gradients>(std::move(trainable), numerics_.device, std::move(storage));
    } else {
      gradients_->Fit(std::move(storage));
    }
  }
  // Not at the failure itself: dropping tensors can wait for Python's GIL, and a regroup must not.
  if (!std::exchange(abandoned_, false)) return;
  if (numerics_.uses_streams) {
    gradients_->Wipe();  // The failed group had stopped writing before this one formed.
  } else {
    gradients_->Reallocate();
  }
}

StepRunner::Work StepRunner::WorkOf(int64_t offset) const {
  return {batching_.CutOf(offset, balancer_.deal().trainers()), DealOf(offset).of(rank_)};
}

bool StepRunner::Seek(int64_t step) {
  const int64_t steps = batching_.steps_per_epoch();
  const int64_t epoch = (step - 1) / steps;
  const Cursor cursor{.usual = WorkOf(0), .last = WorkOf(steps - 1), .step = step};
  if (order_.epoch() == epoch && cursor == cursor_) return false;
  feed_.reset();
  if (order_.epoch() != epoch) order_ = EpochOrder(batching_, epoch);
  cursor_ = cursor;

  // Runs through this trainer's micro-batches from that step to the epoch's end.
  feed_ = data_.Open([steps, order = order_, cursor, offset = ((step - 1) % steps) - 1,
                      left = Work{}]() mutable -> std::optional<Picks> {
    while (left.share.empty()) {
      if (++offset >= steps) return std::nullopt;
      left = offset + 1 < steps ? cursor.usual : cursor.last;
      // There may be billions of steps.
      if (left.share.empty()) offset = std::max(offset, steps - 2);
    }
    return order.MicroBatch(offset, left.cut, left.share.begin++);
  });
  return true;
}

absl::StatusOr<Totals> StepRunner::Run(int64_t step, const LossOf& loss, collective::Group& group,
                                       Requests requests) {
  NoteStep(step);
  Beat(v1::ACTIVITY_LOADING);
  FollowModel(loss, step);
  const bool cold = Seek(step);
  buffers_.Remember();
  FitGradients();
  Remarks remarks{.rank = rank_, .requests = requests, .pace = pace_, .layout = layout_hash_};
  std::optional<SpotCheck> spot_check;
  if (group.size() > 1) {
    Beat(v1::ACTIVITY_COMPARING);
    remarks.spot_check =
        digester_.Digest(spot_check.emplace(model_.tensors().parameters, step).bytes);
    Beat(v1::ACTIVITY_LOADING);
  }
  if (const absl::Status status = Reduce(step, loss, group, remarks); !status.ok()) {
    cursor_ = {};
    abandoned_ = true;
    return status;
  }
  Totals totals = tally_->Read();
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
    wary_until_ = step + kWarySteps;
    return Run(step, loss, group, requests);
  }
  const int64_t offset = (step - 1) % batching_.steps_per_epoch();
  Measure(totals, /*typical=*/!cold && batching_.IsWhole(offset));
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

void StepRunner::TakeBack() {
  model_.Refresh();
  buffers_.Restore();
}

void StepRunner::Measure(const Totals& totals, bool typical) {
  NoteDeviceLag(timer_.lag());
  const int64_t share = balancer_.deal().of(rank_).size();
  pace_ = typical && share > 0 ? absl::ToDoubleSeconds(timer_.elapsed() / share) : 0;
  balancer_.Learn(totals.paces);
  NoteShare(balancer_.deal().of(rank_).size(), balancer_.SpeedOf(rank_));
}

absl::Status StepRunner::Reduce(int64_t step, const LossOf& loss, collective::Group& group,
                                const Remarks& remarks) {
  const c10::AutoGradMode with_gradients(true);
  const int64_t offset = (step - 1) % batching_.steps_per_epoch();
  const Reducer::Context context{*gradients_,    *tally_, group,
                                 DealOf(offset), remarks, numerics_.bf16_gradients};
  const auto reducer =
      numerics_.reproducible ? MakeTreeReducer(context) : MakeOverlappingReducer(context);
  gradients_->Clear();
  tally_->Clear();

  const Share share = context.deal.of(rank_);
  timer_.Start();
  for (int64_t index = share.begin; index < share.end; ++index) {
    RETURN_IF_ERROR(group.status());
    if (remarks.requests.interrupt) {
      reducer->EndMicroBatch(index);
      continue;
    }
    Beat(v1::ACTIVITY_LOADING);
    const Loaded input = feed_->Next();
    SeedRandom(numerics_.device, SeedFor(batching_.seed, RandomUse::kMicroBatch, step, index));
    Beat(v1::ACTIVITY_FORWARD);
    const LossResult result = Forward(loss, input, numerics_);
    Beat(v1::ACTIVITY_BACKWARD);
    Accumulate(step, index, result, *reducer);
    gradients_->Hide();
    // Not before backward, in which activation checkpointing runs layers again.
    model_.Refresh();
    buffers_.CheckOtherParameters();
    CheckFrozenParameters();
    if (index == 0) tally_->SetBuffers(buffers_.Pack());
    buffers_.Restore();
    reducer->EndMicroBatch(index);
  }
  timer_.Stop();
  Beat(v1::ACTIVITY_REDUCING);
  RETURN_IF_ERROR(reducer->Finish());
  tally_->Download(gradients_->tail());
  if (numerics_.uses_streams) {
    Beat(v1::ACTIVITY_LOADING);
    feed_->Prefetch();
    Beat(v1::ACTIVITY_REDUCING);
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
    tally_->Add(result, *result.weight);
    reducer.Backward(micro_batch, result.value, *result.weight / samples);
    return;
  }
  // The arithmetic is the same whether or not the weight is read, so the bits are too.
  const at::Tensor& weight = result.tensor_weight;
  if (step <= wary_until_ && CheckedWeight(weight.item<double>()) == 0) return;
  tally_->Add(result, weight);
  reducer.Backward(micro_batch, result.value, weight.div(samples));
}

}  // namespace lockstep::engine
