#include "worker/loop/definition.h"

#include <absl/strings/str_cat.h>

#include "common/job/fingerprint.h"
#include "worker/runtime/failure.h"

namespace lockstep::engine {
namespace {

// Sizes up to this leave sums of positions far from overflowing.
constexpr int64_t kLargestSize = int64_t{1} << 61;

// Each lane adds 64 bytes to every reduction.
constexpr int64_t kMostLanes = 1 << 16;

void CheckStreamOptions(const RunOptions& options, const Batching& batching) {
  if (!options.micro_batch) {
    FailJob(
        "a stream needs micro_batch: it is cut into global_batch / micro_batch lanes, and at most "
        "that many trainers can share it");
  }
  if (options.order || options.epoch_size) {
    FailJob("a stream has its own order and length; remove order and epoch_size");
  }
  if (batching.recut) FailJob("a stream's lanes cannot be recut; remove recut");
  if (batching.sizes().micro_batches > kMostLanes) {
    FailJob(absl::StrCat("a stream has at most ", kMostLanes, " lanes; raise micro_batch"));
  }
}

}  // namespace

Batching MakeBatching(const RunOptions& options, TrainingData data) {
  DataSource* const* indexed = std::get_if<DataSource*>(&data);
  const int64_t data_size = indexed == nullptr ? 0 : (*indexed)->size();
  Batching batching{.samples = options.epoch_size.value_or(data_size),
                    .global_batch = options.global_batch,
                    .micro_batch = options.micro_batch.value_or(options.global_batch),
                    .seed = options.seed,
                    .shuffle = options.shuffle,
                    .drop_last = options.drop_last,
                    .recut = options.recut.value_or(!options.micro_batch) && !options.reproducible,
                    .order = options.order,
                    .data_size = data_size};
  if (batching.global_batch < 1 || batching.micro_batch < 1 ||
      batching.global_batch % batching.micro_batch != 0) {
    FailJob(absl::StrCat("micro_batch ", batching.micro_batch, " does not divide global_batch ",
                         batching.global_batch,
                         "; both must be positive, and the first a divisor of the second"));
  }
  if (options.bf16_gradients && options.reproducible) {
    FailJob(
        "bf16_gradients would round differently on each number of trainers; remove it or "
        "reproducible");
  }
  if (indexed == nullptr) {
    CheckStreamOptions(options, batching);
    return batching;
  }
  if (data_size < 1) FailJob("the training data is empty");
  if (options.epoch_size && !options.order)
    FailJob("epoch_size needs an order to pick the samples");
  if (batching.samples < 1 || batching.samples > kLargestSize ||
      batching.global_batch > kLargestSize) {
    FailJob("epoch_size and global_batch must be from 1 to 2^61");
  }
  if (batching.steps_per_epoch() < 1) {
    FailJob(absl::StrCat("drop_last leaves nothing of ", batching.samples,
                         " samples with global_batch ", batching.global_batch,
                         "; lower global_batch, or turn drop_last off"));
  }
  return batching;
}

std::string RecutWarning(const RunOptions& options) {
  if (options.recut.has_value() || options.micro_batch || options.reproducible) return "";
  return absl::StrCat(
      "no micro_batch was given, so each batch of ", options.global_batch,
      " is cut into a piece for each trainer. That assumes that no sample's loss depends on the "
      "others in its batch, as it does with in-batch negatives, mixup or BatchNorm. Pass "
      "micro_batch to fix the size of the pieces, or recut=True to accept any");
}

JobFingerprint DescribeOptions(const RunOptions& options, const Batching& batching) {
  const auto flag = [](bool value) { return value ? "true" : "false"; };
  JobFingerprint fingerprint{{"global_batch", absl::StrCat(batching.global_batch)},
                             {"micro_batch", absl::StrCat(batching.micro_batch)},
                             {"seed", absl::StrCat(batching.seed)},
                             {"shuffle", batching.order ? kProgramsOrder : flag(batching.shuffle)},
                             {"drop_last", flag(batching.drop_last)},
                             {"precision", options.bf16 ? "bf16" : "float32"},
                             {"reproducible", flag(options.reproducible)}};
  if (batching.data_size > 0) {
    fingerprint["samples"] = absl::StrCat(batching.data_size);
  } else {
    fingerprint["lanes"] = absl::StrCat(batching.sizes().micro_batches);
  }
  if (batching.order) fingerprint["epoch_size"] = absl::StrCat(batching.samples);
  if (options.bf16_gradients) fingerprint["bf16_gradients"] = "true";
  for (const auto& [name, value] : options.definition) {
    fingerprint.emplace((fingerprint.contains(name) ? "definition." : "") + ValidUtf8(name),
                        ValidUtf8(value));
  }
  return fingerprint;
}

}  // namespace lockstep::engine
