#include "worker/loop/evaluator.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include <ATen/ops/cat.h>
#include <absl/cleanup/cleanup.h>
#include <c10/core/GradMode.h>

#include "common/base/text.h"
#include "common/job/scores.h"
#include "worker/protocol/evaluation_protocol.h"
#include "worker/runtime/activity.h"
#include "worker/runtime/failure.h"
#include "worker/runtime/random.h"
#include "worker/state/tensors.h"
#include "worker/step/buffers.h"
#include "worker/step/step_totals.h"

namespace lockstep::engine {
namespace {

// Predictions pass through the coordinator's memory, in messages of a bounded size.
constexpr int64_t kReportBytes = 8 << 20;
constexpr int64_t kBatchBytes = 32 << 20;
constexpr int64_t kAllBytes = 512 << 20;

// The means, and each batch's encoded predictions if there are any.
struct Outcome {
  v1::Scores scores;
  std::vector<std::string> predictions;
};

std::vector<int64_t> Count(int64_t begin, int64_t end) {
  std::vector<int64_t> numbers(end - begin);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

int64_t BatchCount(const Evaluation& evaluation) {
  return ((evaluation.data.size() - 1) / evaluation.batch_size) + 1;
}

BatchSampler SamplerOf(const Evaluation& evaluation, std::vector<int64_t> batches) {
  return [batches = std::move(batches), next = size_t{0}, size = evaluation.batch_size,
          samples = evaluation.data.size(),
          seed = evaluation.seed]() mutable -> std::optional<BatchIndices> {
    if (next == batches.size()) return std::nullopt;
    const int64_t begin = batches[next++] * size;
    BatchIndices selection{.indices = Count(begin, begin + std::min(size, samples - begin))};
    for (const int64_t index : selection.indices) {
      selection.seeds.push_back(SeedFor(seed, RandomUse::kEvaluatedSample, index));
    }
    return selection;
  };
}

std::string EncodePredictions(const StateDict& predictions, int64_t batches) {
  if (predictions.empty()) return "";
  std::string bytes = EncodeTensors(predictions);
  if (std::ssize(bytes) > std::min(kBatchBytes, kAllBytes / batches)) {
    FailJob(absl::StrCat("the predictions, with the updates of any torchmetrics objects, take ",
                         bytes.size(), " bytes in one of ", batches,
                         " batches, but evaluate gathers at most ", kBatchBytes >> 20,
                         " MiB from a batch and ", kAllBytes >> 20,
                         " MiB in all; give less, such as classes instead of logits"));
  }
  return bytes;
}

// Computes `batches` in order, and stops early once their predictions take `enough_bytes`.
std::vector<v1::BatchResult> Compute(const Evaluation& evaluation,
                                     const std::vector<int64_t>& batches, int64_t enough_bytes) {
  const Numerics& numerics = evaluation.numerics;
  const int64_t count = BatchCount(evaluation);
  const std::unique_ptr<BatchIterator> iterator =
      evaluation.data.Open(SamplerOf(evaluation, batches));
  Buffers buffers(evaluation.model, evaluation.layout, numerics.device);
  evaluation.model.Refresh();
  buffers.Remember();
  std::vector<v1::BatchResult> results;
  std::vector<std::vector<std::string>> names;
  std::vector<at::Tensor> values;
  std::map<size_t, at::Tensor> unread_weights;
  for (int64_t bytes = 0; const int64_t index : batches) {
    BeginActivity(v1::ACTIVITY_EVALUATING);
    const LoadedBatch input = iterator->Next();
    SeedRandom(numerics.device,
               SeedFor(evaluation.seed, RandomUse::kEvaluation, evaluation.key.step(), index));
    const LossResult loss = Forward(evaluation.loss, input, numerics);
    values.push_back(StackValues(loss, numerics.device));
    if (loss.tensor_weight.defined()) unread_weights[results.size()] = loss.tensor_weight;
    v1::BatchResult& result = results.emplace_back();
    result.set_index(index);
    result.set_weight(loss.weight.value_or(0));
    result.set_predictions(EncodePredictions(loss.predictions, count));
    evaluation.model.Refresh();
    buffers.Restore();
    names.push_back({"loss"});
    for (const auto& [name, value] : loss.metrics) names.back().push_back(name);
    bytes += std::ssize(result.predictions());
    if (bytes >= enough_bytes) break;
  }
  // The host waits for the device once, not once per batch.
  const at::Tensor host = at::cat(values).cpu();
  const float* value = host.const_data_ptr<float>();
  for (size_t i = 0; i < results.size(); ++i) {
    for (const std::string& name : names[i]) (*results[i].mutable_values())[name] = *value++;
  }
  for (const auto& [i, weight] : unread_weights) {
    results[i].set_weight(CheckedWeight(weight.item<double>()));
  }
  return results;
}

Outcome EvaluateAlone(const Evaluation& evaluation) {
  ScoreSum sum;
  Outcome outcome;
  for (v1::BatchResult& result : Compute(evaluation, Count(0, BatchCount(evaluation)), INT64_MAX)) {
    sum.Add(result);
    outcome.predictions.push_back(std::move(*result.mutable_predictions()));
  }
  outcome.scores = sum.Means(evaluation.data.size());
  return outcome;
}

Outcome EvaluateTogether(const Evaluation& evaluation, CoordinatorClient& coordinator) {
  using Action = EvaluationProtocol::Action;
  v1::EvaluationStatus description;
  *description.mutable_key() = evaluation.key;
  description.set_name(ValidUtf8(evaluation.name));
  description.set_samples(evaluation.data.size());
  description.set_batches(BatchCount(evaluation));
  for (EvaluationProtocol protocol(coordinator, description);;) {
    const auto [action, orders] = coordinator.AwaitAction(
        [&](const v1::TrainerOrders& newest) { return protocol.Next(newest); });
    if (action == Action::kNextPage) continue;
    if (action == Action::kComputeShare) {
      protocol.OnComputed(Compute(evaluation, protocol.share(), kReportBytes));
      continue;
    }
    Outcome outcome = action == Action::kComputeAll
                          ? EvaluateAlone(evaluation)
                          : Outcome{.predictions = protocol.TakePredictions()};
    if (orders->evaluation().has_scores()) outcome.scores = orders->evaluation().scores();
    return outcome;
  }
}

StateDict JoinPredictions(const std::vector<std::string>& batches) {
  std::map<std::string, std::vector<at::Tensor>> pieces;
  for (const std::string& batch : batches) {
    if (batch.empty()) continue;
    const absl::StatusOr<StateDict> tensors = DecodeTensors(batch);
    TORCH_CHECK(tensors.ok(), "a batch's predictions are damaged: ", tensors.status().message());
    for (const auto& [name, tensor] : *tensors) {
      std::vector<at::Tensor>& earlier = pieces[name];
      if (tensor.dim() == 0 ||
          (!earlier.empty() && tensor.sizes().slice(1) != earlier[0].sizes().slice(1))) {
        FailJob(c10::str("a batch's predictions have the shape ", tensor.sizes(),
                         ", so they cannot be joined to the others' along the first dimension; pad "
                         "or flatten them"));
      }
      earlier.push_back(tensor);
    }
  }
  StateDict joined;
  for (const auto& [name, tensors] : pieces) joined[name] = at::cat(tensors);
  return joined;
}

}  // namespace

Scores Evaluate(const Evaluation& evaluation, CoordinatorClient* coordinator) {
  if (evaluation.data.size() < 1) FailJob("the data set to evaluate on is empty");
  if (evaluation.batch_size < 1) FailJob("an evaluation's batch_size must be at least 1");
  const c10::NoGradGuard no_grad;
  const absl::Cleanup restore_mode = evaluation.model.EnterEvalMode();
  const absl::Cleanup restore_random = RememberRandom(evaluation.numerics.device);
  const Outcome outcome = coordinator == nullptr ? EvaluateAlone(evaluation)
                                                 : EvaluateTogether(evaluation, *coordinator);
  return {.means = {outcome.scores.values().begin(), outcome.scores.values().end()},
          .predictions = JoinPredictions(outcome.predictions)};
}

}  // namespace lockstep::engine
