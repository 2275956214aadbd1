#include "worker/step/micro_batch_balancer.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

namespace lockstep::engine {
namespace {

// The least that a pace is measured over.
constexpr int kSteps = 3;
constexpr double kSeconds = 0.25;
constexpr int kMostPatience = 16;
// A new deal must take less than this share of the old one's time.
constexpr double kWorthwhile = 0.95;

}  // namespace

Deal Deal::Even(int64_t micro_batches, int trainers) {
  Deal deal;
  for (int64_t ranks = 1; ranks <= trainers; ++ranks) {
    deal.ends_.push_back(((ranks * micro_batches) + trainers - 1) / trainers);
  }
  return deal;
}

Deal Deal::ByPace(int64_t micro_batches, std::span<const double> paces) {
  std::vector<int64_t> shares(paces.size(), 1);
  // When a rank would be done if it got one more.
  using Bid = std::pair<double, size_t>;
  std::priority_queue<Bid, std::vector<Bid>, std::greater<>> bids;
  for (size_t rank = 0; rank < paces.size(); ++rank) bids.emplace(2 * paces[rank], rank);
  for (int64_t dealt = std::ssize(paces); dealt < micro_batches; ++dealt) {
    const auto [done, rank] = bids.top();
    bids.pop();
    bids.emplace(done + paces[rank], rank);
    ++shares[rank];
  }
  Deal deal;
  std::partial_sum(shares.begin(), shares.end(), std::back_inserter(deal.ends_));
  return deal;
}

double Deal::Seconds(std::span<const double> paces) const {
  double longest = 0;
  for (int rank = 0; rank < trainers(); ++rank) {
    longest = std::max(longest, static_cast<double>(of(rank).size()) * paces[rank]);
  }
  return longest;
}

MicroBatchBalancer::MicroBatchBalancer(int64_t micro_batches, int trainers)
    : deal_(Deal::Even(micro_batches, trainers)), speeds_(trainers), pace_sums_(trainers) {}

void MicroBatchBalancer::Learn(std::span<const float> paces) {
  if (!std::ranges::all_of(paces, [](float pace) { return pace > 0; })) return;
  std::ranges::transform(pace_sums_, paces, pace_sums_.begin(), std::plus());
  const double seconds = deal_.Seconds(pace_sums_);
  if (++steps_ < patience_ * kSteps || seconds < patience_ * kSeconds) return;

  std::vector<double> sorted = pace_sums_;
  const auto median = sorted.begin() + ((std::ssize(sorted) - 1) / 2);
  std::ranges::nth_element(sorted, median);
  std::ranges::transform(pace_sums_, speeds_.begin(), [&](double sum) { return *median / sum; });

  Deal best = Deal::ByPace(deal_.micro_batches(), pace_sums_);
  if (best.Seconds(pace_sums_) < kWorthwhile * seconds) {
    deal_ = std::move(best);
    patience_ = std::min(2 * patience_, kMostPatience);
  } else {
    patience_ = std::max(patience_ / 2, 1);
  }
  std::ranges::fill(pace_sums_, 0);
  steps_ = 0;
}

}  // namespace lockstep::engine
