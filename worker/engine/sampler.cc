#include "worker/engine/sampler.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/randperm.h>
#include <absl/strings/str_cat.h>

#include "worker/engine/runtime.h"

namespace lockstep::engine {

Cut Batching::CutOf(int64_t offset, int trainers) const {
  const int64_t given = sizes().micro_batches;
  if (!IsWhole(offset)) return {.count = std::min(given, StepSize(offset))};
  const int64_t count = sizes().CutFor(trainers);
  return {.count = count, .hands = count != given && count % trainers == 0 ? trainers : 1};
}

EpochOrder::EpochOrder(Batching batching, int64_t epoch)
    : batching_(std::move(batching)), epoch_(epoch) {
  if (batching_.order || !batching_.shuffle) return;
  auto permutation = std::make_shared<std::vector<int64_t>>(batching_.samples);
  at::Tensor view = at::from_blob(permutation->data(), {batching_.samples}, at::kLong);
  const uint64_t seed = static_cast<uint64_t>(batching_.seed) + static_cast<uint64_t>(epoch);
  at::randperm_out(view, batching_.samples, at::detail::createCPUGenerator(seed));
  samples_ = std::move(permutation);
}

// Every trainer asks for the whole step, so the answer cannot depend on how that is shared out.
void EpochOrder::AskUser(int64_t offset) {
  const int64_t first = batching_.SamplesIn(offset);
  if (samples_ != nullptr && first_ == first) return;
  std::vector<int64_t> positions(batching_.StepSize(offset));
  std::iota(positions.begin(), positions.end(), first);
  // torch's generator takes 32 bits of a seed, and random ones would repeat whole steps of a long
  // job.
  const uint64_t seed = SeedFor(batching_.seed, RandomUse::kOrder, epoch_) + offset;
  std::vector<int64_t> samples = batching_.order(epoch_, positions, seed);
  if (samples.size() != positions.size()) {
    Refuse(absl::StrCat("the order gave ", samples.size(), " indices for ", positions.size(),
                        " positions; give one for each"));
  }
  for (const int64_t sample : samples) {
    if (sample < 0 || sample >= batching_.data_size) {
      Refuse(absl::StrCat("the order gave the index ", sample, ", but the data set's are 0 to ",
                          batching_.data_size - 1));
    }
  }
  samples_ = std::make_shared<const std::vector<int64_t>>(std::move(samples));
  first_ = first;
}

Picks EpochOrder::MicroBatch(int64_t offset, Cut cut, int64_t index) {
  if (batching_.order) AskUser(offset);
  const int64_t per_hand = cut.count / cut.hands;
  const int64_t first =
      batching_.SamplesIn(offset) + (index % per_hand * cut.hands) + (index / per_hand);
  const int64_t end = batching_.SamplesIn(offset + 1);
  Picks picks;
  for (int64_t position = first; position < end; position += cut.count) {
    picks.indices.push_back(samples_ == nullptr ? position : (*samples_)[position - first_]);
    picks.seeds.push_back(SeedFor(batching_.seed, RandomUse::kSample, epoch_, position));
  }
  return picks;
}

}  // namespace lockstep::engine
