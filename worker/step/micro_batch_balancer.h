#pragma once

#include <cstdint>
#include <span>
#include <vector>

// Decides which trainer computes which of a step's micro-batches. A *timing* is the seconds that
// one trainer takes per micro-batch.
namespace lockstep::engine {

// The micro-batches of one trainer, as a half-open range of their numbers.
struct Share {
  bool operator==(const Share&) const = default;
  int64_t size() const { return end - begin; }
  bool empty() const { return begin == end; }

  int64_t begin = 0;
  int64_t end = 0;
};

// Gives each of a step's micro-batches to exactly one trainer. The shares are consecutive, and rank
// 0's comes first.
class Assignment {
 public:
  // Returns shares that differ by at most one. Rank 0's is not empty.
  static Assignment Even(int64_t micro_batches, int trainers);
  // Returns the shares that end soonest, given each rank's timing. No share is empty, so that every
  // trainer goes on being measured. There must be enough micro-batches for that.
  static Assignment Balanced(int64_t micro_batches, std::span<const double> timings);

  // Returns shares of the given sizes, by rank.
  static Assignment Of(std::span<const int64_t> sizes);

  int trainers() const { return static_cast<int>(ends_.size()); }
  int64_t micro_batches() const { return ends_.back(); }
  Share ShareOf(int rank) const { return {rank == 0 ? 0 : ends_[rank - 1], ends_[rank]}; }
  // Returns how long the slowest trainer takes over its share.
  double Seconds(std::span<const double> timings) const;

 private:
  std::vector<int64_t> ends_;
};

// Moves micro-batches from slow trainers to fast ones. Every member of a generation has a balancer
// of its own. They agree without any message, because each step's reduction gives all of them the
// same timings. Not thread-safe.
class MicroBatchBalancer {
 public:
  MicroBatchBalancer(int64_t micro_batches, int trainers);

  const Assignment& assignment() const { return assignment_; }
  // Returns a rank's speed relative to the median trainer's, or 0 while that is unknown.
  double SpeedOf(int rank) const { return speeds_[rank]; }

  // Takes each rank's timing in one step, and may change the assignment. A step is ignored if any
  // rank has 0, which means that it was not measured.
  void Learn(std::span<const float> timings);

 private:
  Assignment assignment_;
  std::vector<double> speeds_;
  // Each rank's timings, summed over the `steps_` steps since the assignment was last reconsidered.
  std::vector<double> timing_sums_;
  int steps_ = 0;
  // Multiplies the time between two changes. It grows while the assignment keeps changing, since
  // each change throws away the batches that were loaded ahead.
  int backoff_ = 1;
};

}  // namespace lockstep::engine
