// A sum goes through the shared memory one *chunk* at a time, and each chunk is cut into one
// *slice* per member:
//
//   1. Each member copies its terms into its own area, except for its own slice of them.
//   2. After a barrier, each member adds up its slice of all terms, and copies the result into the
//      common area.
//   3. After another barrier, each member copies the other slices from the common area.
//
// An area is written only after a barrier that its readers reach once they are done with it.

#include "worker/collective/host_sum.h"

#include <algorithm>
#include <cstring>

#include <ATen/Dispatch.h>
#include <absl/log/absl_check.h>

#include "common/base/simd.h"
#include "worker/runtime/fault_points.h"

namespace lockstep::collective {
namespace {

constexpr int64_t kCacheLineBytes = 64;

// `total` may be one of the operands.
template <typename Number>
[[gnu::always_inline]] inline void Add(const Number* left, const Number* right, Number* total,
                                       int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) total[i] = left[i] + right[i];
}

LOCKSTEP_WITH_AVX2_CLONE
void Add(const float* left, const float* right, float* total, int64_t count) {
  Add<float>(left, right, total, count);
}

template <typename Number>
class HostSum {
 public:
  HostSum(HostMemory& memory, const Sum& sum)
      : memory_(memory),
        sum_(sum),
        chunk_size_(WholeLines(HostMemory::kAreaBytes / sizeof(Number) /
                               std::ranges::max(sum.bracketing.terms_by_rank))) {
    for (const at::Tensor& piece : sum.result) starts_.push_back(starts_.back() + piece.numel());
    for (int rank = 0; const int count : sum.bracketing.terms_by_rank) {
      if (rank == memory.rank()) first_own_ = std::ssize(staged_);
      for (int term = 0; term < count; ++term) staged_.push_back(Area(rank) + (term * chunk_size_));
      ++rank;
    }
    operands_.resize(staged_.size());
  }

  void Run() {
    for (chunk_ = 0; chunk_ < starts_.back(); chunk_ += chunk_size_) {
      const int64_t size = std::min(chunk_size_, starts_.back() - chunk_);
      const auto boundary = [&](int rank) {
        return rank == memory_.size() ? size : WholeLines(size * rank / memory_.size());
      };
      const int64_t begin = boundary(memory_.rank());
      const int64_t end = boundary(memory_.rank() + 1);
      ForEachSegment(0, begin, &HostSum::Stage);
      ForEachSegment(end, size, &HostSum::Stage);
      memory_.Barrier();
      ForEachSegment(begin, end, &HostSum::AddUp);
      ReachFaultPoint(kSummingFaultPoint);
      memory_.Barrier();
      ForEachSegment(0, begin, &HostSum::Fetch);
      ForEachSegment(end, size, &HostSum::Fetch);
    }
  }

 private:
  // A run of elements that lies within one piece and one chunk.
  struct Segment {
    Number* In(const Pieces& pieces) const {
      return static_cast<Number*>(pieces[piece].mutable_data_ptr()) + in_piece;
    }
    void Copy(const Number* from, Number* to) const {
      if (from != to) std::memcpy(to, from, count * sizeof(Number));
    }

    size_t piece;
    int64_t in_piece;
    int64_t in_chunk;
    int64_t count;
  };

  // Rounds down to whole cache lines, so that no two members write to the same line.
  static int64_t WholeLines(int64_t count) {
    return count - (count % (kCacheLineBytes / sizeof(Number)));
  }

  Number* Area(int index) const { return reinterpret_cast<Number*>(memory_.area(index)); }

  void ForEachSegment(int64_t begin, int64_t end, void (HostSum::*work)(const Segment&)) {
    while (begin < end) {
      const auto next = std::ranges::upper_bound(starts_, chunk_ + begin);
      const Segment segment{.piece = static_cast<size_t>(next - starts_.begin() - 1),
                            .in_piece = chunk_ + begin - *(next - 1),
                            .in_chunk = begin,
                            .count = std::min(end, *next - chunk_) - begin};
      (this->*work)(segment);
      begin += segment.count;
    }
  }

  void Stage(const Segment& segment) {
    for (int64_t term = first_own_; const Pieces& own : sum_.terms) {
      segment.Copy(segment.In(own), staged_[term++] + segment.in_chunk);
    }
  }

  void AddUp(const Segment& segment) {
    std::ranges::transform(staged_, operands_.begin(),
                           [&](Number* staged) { return staged + segment.in_chunk; });
    for (int64_t term = first_own_; const Pieces& own : sum_.terms)
      operands_[term++] = segment.In(own);
    Number* result = segment.In(sum_.result);
    const auto& additions = sum_.bracketing.additions;
    if (additions.empty()) segment.Copy(operands_[0], result);
    for (const Bracketing::Addition& addition : additions) {
      Number* into = operands_[addition.into];
      Add(into, operands_[addition.from], &addition == &additions.back() ? result : into,
          segment.count);
    }
    segment.Copy(result, Area(memory_.size()) + segment.in_chunk);
  }

  void Fetch(const Segment& segment) {
    segment.Copy(Area(memory_.size()) + segment.in_chunk, segment.In(sum_.result));
  }

  HostMemory& memory_;
  const Sum& sum_;
  const int64_t chunk_size_;
  // The offset at which each piece begins, and then the end of the last.
  std::vector<int64_t> starts_{0};
  // Where each term's chunk lies in the shared memory, and the number of this member's first term.
  std::vector<Number*> staged_;
  int64_t first_own_ = 0;
  std::vector<Number*> operands_;
  // The offset at which the current chunk begins.
  int64_t chunk_ = 0;
};

}  // namespace

void SumOnHost(HostMemory& memory, const Sum& sum) {
  ABSL_CHECK_EQ(std::ssize(sum.bracketing.terms_by_rank), memory.size());
  ABSL_CHECK_EQ(std::ssize(sum.terms), sum.bracketing.terms_by_rank[memory.rank()]);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, sum.result.at(0).scalar_type(), "sum",
                                  [&] { HostSum<scalar_t>(memory, sum).Run(); });
}

}  // namespace lockstep::collective
