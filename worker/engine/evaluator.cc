#include "worker/engine/evaluator.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include <ATen/ops/cat.h>
#include <absl/cleanup/cleanup.h>
#include <c10/core/GradMode.h>

#include "common/messages.h"
#include "common/scores.h"

namespace lockstep::engine {
namespace {

std::vector<int64_t> Count(int64_t begin, int64_t end) {
  std::vector<int64_t> numbers(end - begin);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

int64_t BatchCount(const Evaluation& evaluation) {
  return (evaluation.data.size() + evaluation.batch_size - 1) / evaluation.batch_size;
}

std::vector<v1::BatchResult> Compute(const Evaluation& evaluation,
                                     const std::vector<int64_t>& batches) {
  const Numerics& numerics = evaluation.numerics;
  Prefetcher prefetcher(evaluation.data, numerics.device, [&, next = size_t{0}]() mutable {
    if (next == batches.size()) return std::vector<int64_t>();
    const int64_t begin = batches[next++] * evaluation.batch_size;
    return Count(begin, std::min(begin + evaluation.batch_size, evaluation.data.size()));
  });
  Buffers buffers(evaluation.model.buffers());
  buffers.Remember();
  std::vector<v1::BatchResult> results;
  std::vector<std::vector<std::string>> names;
  std::vector<at::Tensor> values;
  for (const int64_t index : batches) {
    Beat(v1::ACTIVITY_EVALUATING);
    SeedRandom(numerics.device, evaluation.seed, RandomUse::kEvaluation, evaluation.key.step(),
               index);
    const Loss loss = Forward(evaluation.loss, prefetcher.Next(), numerics);
    values.push_back(StackValues(loss, numerics.device));
    buffers.Restore();
    results.emplace_back().set_index(index);
    results.back().set_weight(loss.weight.value_or(0));
    names.push_back({"loss"});
    for (const auto& [name, value] : loss.metrics) names.back().push_back(name);
  }
  // The device is waited for once, not once per batch.
  const at::Tensor host = at::cat(values).cpu();
  const float* value = host.const_data_ptr<float>();
  for (size_t i = 0; i < results.size(); ++i) {
    for (const std::string& name : names[i]) (*results[i].mutable_values())[name] = *value++;
  }
  return results;
}

v1::Scores EvaluateAlone(const Evaluation& evaluation) {
  ScoreSum sum;
  for (const v1::BatchResult& result : Compute(evaluation, Count(0, BatchCount(evaluation)))) {
    sum.Add(result);
  }
  return sum.Means(evaluation.data.size());
}

v1::Scores EvaluateTogether(const Evaluation& evaluation, Control& control) {
  control.Update([&](v1::TrainerStatus& status) {
    v1::EvaluationStatus& mine = *status.mutable_evaluation();
    *mine.mutable_key() = evaluation.key;
    mine.set_name(ValidUtf8(evaluation.name));
    mine.set_samples(evaluation.data.size());
    mine.set_batches(BatchCount(evaluation));
  });
  const absl::Cleanup leave = [&] {
    control.Update([](v1::TrainerStatus& status) { status.clear_evaluation(); });
  };
  for (std::vector<int64_t> share;;) {
    const Control::Orders all = control.Await([&](const v1::TrainerOrders& candidate) {
      const v1::EvaluationOrders& orders = candidate.evaluation();
      const bool new_share = !orders.share().empty() && !std::ranges::equal(orders.share(), share);
      return Same(orders.key(), evaluation.key) &&
             (orders.has_scores() || orders.alone() || new_share);
    });
    const v1::EvaluationOrders& orders = all->evaluation();
    if (orders.has_scores()) return orders.scores();
    if (orders.alone()) return EvaluateAlone(evaluation);
    share.assign(orders.share().begin(), orders.share().end());
    const std::vector<v1::BatchResult> results = Compute(evaluation, share);
    control.Update([&](v1::TrainerStatus& status) {
      status.mutable_evaluation()->mutable_results()->Assign(results.begin(), results.end());
    });
  }
}

}  // namespace

Scores Evaluate(const Evaluation& evaluation, Control* control) {
  if (evaluation.data.size() < 1) Refuse("the data set to evaluate on is empty");
  const c10::NoGradGuard no_grad;
  const absl::Cleanup restore_mode = evaluation.model.EnterEvalMode();
  const absl::Cleanup restore_random = RememberRandom(evaluation.numerics.device);
  const v1::Scores scores =
      control == nullptr ? EvaluateAlone(evaluation) : EvaluateTogether(evaluation, *control);
  return {scores.values().begin(), scores.values().end()};
}

}  // namespace lockstep::engine
