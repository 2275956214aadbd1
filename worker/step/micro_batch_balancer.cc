#include "worker/step/micro_batch_balancer.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

#include <absl/log/absl_check.h>
#include <absl/log/absl_log.h>
#include <absl/strings/str_join.h>

namespace lockstep::engine {
namespace {

// Timings are summed over at least this many steps and seconds before they count.
constexpr int kMinMeasuredSteps = 3;
constexpr double kMinMeasuredSeconds = 0.25;
constexpr int kMaxBackoff = 16;
// A new assignment must take less than this fraction of the old one's time.
constexpr double kWorthwhileRatio = 0.95;

}  // namespace

Assignment Assignment::Even(int64_t micro_batches, int trainers) {
  ABSL_CHECK_GT(trainers, 0);
  Assignment assignment;
  for (int64_t ranks = 1; ranks <= trainers; ++ranks) {
    assignment.ends_.push_back(((ranks * micro_batches) + trainers - 1) / trainers);
  }
  return assignment;
}

Assignment Assignment::Balanced(int64_t micro_batches, std::span<const double> timings) {
  std::vector<int64_t> shares(timings.size(), 1);
  // Each further micro-batch goes to the rank that would finish it first. A candidate holds that
  // finishing time and the rank.
  using Candidate = std::pair<double, size_t>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  for (size_t rank = 0; rank < timings.size(); ++rank) candidates.emplace(2 * timings[rank], rank);
  for (int64_t assigned = std::ssize(timings); assigned < micro_batches; ++assigned) {
    const auto [done, rank] = candidates.top();
    candidates.pop();
    candidates.emplace(done + timings[rank], rank);
    ++shares[rank];
  }
  return Of(shares);
}

Assignment Assignment::Of(std::span<const int64_t> sizes) {
  Assignment assignment;
  std::partial_sum(sizes.begin(), sizes.end(), std::back_inserter(assignment.ends_));
  return assignment;
}

double Assignment::Seconds(std::span<const double> timings) const {
  double longest = 0;
  for (int rank = 0; rank < trainers(); ++rank) {
    longest = std::max(longest, static_cast<double>(ShareOf(rank).size()) * timings[rank]);
  }
  return longest;
}

MicroBatchBalancer::MicroBatchBalancer(int64_t micro_batches, int trainers)
    : assignment_(Assignment::Even(micro_batches, trainers)),
      speeds_(trainers),
      timing_sums_(trainers) {}

void MicroBatchBalancer::Learn(std::span<const float> timings) {
  ABSL_CHECK_EQ(timings.size(), timing_sums_.size());
  if (!std::ranges::all_of(timings, [](float timing) { return timing > 0; })) return;
  std::ranges::transform(timing_sums_, timings, timing_sums_.begin(), std::plus());
  const double seconds = assignment_.Seconds(timing_sums_);
  if (++steps_ < backoff_ * kMinMeasuredSteps || seconds < backoff_ * kMinMeasuredSeconds) return;

  std::vector<double> sorted = timing_sums_;
  const auto median = sorted.begin() + ((std::ssize(sorted) - 1) / 2);
  std::ranges::nth_element(sorted, median);
  std::ranges::transform(timing_sums_, speeds_.begin(), [&](double sum) { return *median / sum; });

  Assignment best = Assignment::Balanced(assignment_.micro_batches(), timing_sums_);
  if (best.Seconds(timing_sums_) < kWorthwhileRatio * seconds) {
    assignment_ = std::move(best);
    ABSL_VLOG(1) << "reassigned the micro-batches for the ranks' speeds "
                 << absl::StrJoin(speeds_, ", ");
    backoff_ = std::min(2 * backoff_, kMaxBackoff);
  } else {
    backoff_ = std::max(backoff_ / 2, 1);
  }
  std::ranges::fill(timing_sums_, 0);
  steps_ = 0;
}

}  // namespace lockstep::engine
