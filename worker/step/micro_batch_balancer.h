#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep::engine {

// A half-open range of micro-batch numbers.
struct Share {
  bool operator==(const Share&) const = default;
  int64_t size() const { return end - begin; }
  bool empty() const { return begin == end; }

  int64_t begin = 0;
  int64_t end = 0;
};

// Who computes which of a step's micro-batches. The shares are consecutive, from rank 0's on.
class Deal {
 public:
  // The shares differ by at most one, and rank 0's is not empty.
  static Deal Even(int64_t micro_batches, int trainers);
  // The shares that end soonest at these seconds per micro-batch. None is empty, so that every
  // trainer goes on being measured; there must be enough micro-batches for that.
  static Deal ByPace(int64_t micro_batches, std::span<const double> paces);

  int trainers() const { return static_cast<int>(ends_.size()); }
  int64_t micro_batches() const { return ends_.back(); }
  Share of(int rank) const { return {rank == 0 ? 0 : ends_[rank - 1], ends_[rank]}; }
  // Until the last trainer is done.
  double Seconds(std::span<const double> paces) const;

 private:
  std::vector<int64_t> ends_;
};

// Moves micro-batches from slow trainers to fast ones. Every member of a generation has a dealer,
// and they agree because they learn the same paces from each step's reduction.
class MicroBatchBalancer {
 public:
  MicroBatchBalancer(int64_t micro_batches, int trainers);

  const Deal& deal() const { return deal_; }
  // Over the median trainer's, or 0 while that is unknown.
  double SpeedOf(int rank) const { return speeds_[rank]; }

  // Takes each rank's seconds per micro-batch in one step, or 0 where that was not measured.
  void Learn(std::span<const float> paces);

 private:
  Deal deal_;
  std::vector<double> speeds_;
  // Since the deal was last thought over.
  std::vector<double> pace_sums_;
  int steps_ = 0;
  // Grows while the deal keeps changing, since each change throws away what was loaded ahead.
  int patience_ = 1;
};

}  // namespace lockstep::engine
