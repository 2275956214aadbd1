#include "common/job/batch_sizes.h"

#include <algorithm>

#include <absl/strings/str_cat.h>

namespace lockstep {
namespace {

// The advice aims for a busiest trainer with at most this multiple of an even share.
constexpr double kTolerableImbalance = 1.15;
// The search for a better divisor ends at this many micro-batches per slot.
constexpr int64_t kMaxMicroBatchesPerSlot = 16;

int64_t DivideUp(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }

int64_t FinestCut(const BatchSizes& sizes) {
  return std::max(sizes.micro_batches, sizes.recut ? sizes.global_batch / 2 : 0);
}

}  // namespace

BatchSizes BatchSizes::Of(const v1::JobSpec& spec) {
  return {.global_batch = spec.global_batch(),
          .micro_batches = spec.global_batch() / spec.micro_batch(),
          .recut = (spec.recut() || !spec.has_recut()) && !spec.reproducible()};
}

int64_t BatchSizes::CutFor(int trainers) const {
  return std::min(DivideUp(micro_batches, trainers) * trainers, FinestCut(*this));
}

int BatchSizes::UsefulTrainers(int available) const {
  if (available < 1) return 0;
  const int64_t cut = CutFor(available);
  return static_cast<int>(DivideUp(cut, DivideUp(cut, available)));
}

std::optional<std::string> BatchSizes::Advise(int slots) const {
  const int useful = UsefulTrainers(slots);
  if (recut || useful == slots) return std::nullopt;
  const auto busiest = [&](int64_t cut) { return DivideUp(cut, slots) * (global_batch / cut); };
  const double even = static_cast<double>(global_batch) / slots;
  int64_t best = micro_batches;
  const int64_t last = std::min(global_batch, kMaxMicroBatchesPerSlot * slots);
  for (int64_t cut = best + 1; cut <= last && busiest(best) > kTolerableImbalance * even; ++cut) {
    if (global_batch % cut == 0 && busiest(cut) < busiest(best)) best = cut;
  }
  if (best == micro_batches) return std::nullopt;
  return absl::StrCat("with micro_batch ", global_batch / micro_batches, ", a step is as short on ",
                      useful, " of the ", slots, " slots; with micro_batch ", global_batch / best,
                      " the busiest trainer would have ", busiest(best), " samples instead of ",
                      busiest(micro_batches));
}

}  // namespace lockstep
