// A sum goes through the shared memory one *chunk* at a time, and each chunk is cut into one
// *slice* per member:
//
//   1. Each member copies its terms into its own area, all but its own slice of them.
//   2. After a barrier, each adds up its slice of all terms, and copies that into the common area.
//   3. After another, each copies the other slices from there.
//
// An area is written only after a barrier that its readers reach once they are done with it.

#include "worker/collective/host_sum.h"

#include <algorithm>
#include <cstring>

#include <ATen/Dispatch.h>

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

#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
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
      ForEachStretch(0, begin, &HostSum::Stage);
      ForEachStretch(end, size, &HostSum::Stage);
      memory_.Barrier();
      ForEachStretch(begin, end, &HostSum::AddUp);
      memory_.Barrier();
      ForEachStretch(0, begin, &HostSum::Fetch);
      ForEachStretch(end, size, &HostSum::Fetch);
    }
  }

 private:
  // Elements that lie within one piece and one chunk.
  struct Stretch {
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

  // So that no two members write to one cache line.
  static int64_t WholeLines(int64_t count) {
    return count - (count % (kCacheLineBytes / sizeof(Number)));
  }

  Number* Area(int index) const { return reinterpret_cast<Number*>(memory_.area(index)); }

  void ForEachStretch(int64_t begin, int64_t end, void (HostSum::*work)(const Stretch&)) {
    while (begin < end) {
      const auto next = std::ranges::upper_bound(starts_, chunk_ + begin);
      const Stretch stretch{.piece = static_cast<size_t>(next - starts_.begin() - 1),
                            .in_piece = chunk_ + begin - *(next - 1),
                            .in_chunk = begin,
                            .count = std::min(end, *next - chunk_) - begin};
      (this->*work)(stretch);
      begin += stretch.count;
    }
  }

  void Stage(const Stretch& stretch) {
    for (int64_t term = first_own_; const Pieces& own : sum_.terms) {
      stretch.Copy(stretch.In(own), staged_[term++] + stretch.in_chunk);
    }
  }

  void AddUp(const Stretch& stretch) {
    std::ranges::transform(staged_, operands_.begin(),
                           [&](Number* staged) { return staged + stretch.in_chunk; });
    for (int64_t term = first_own_; const Pieces& own : sum_.terms)
      operands_[term++] = stretch.In(own);
    Number* result = stretch.In(sum_.result);
    const auto& additions = sum_.bracketing.additions;
    if (additions.empty()) stretch.Copy(operands_[0], result);
    for (const Bracketing::Addition& addition : additions) {
      Number* into = operands_[addition.into];
      Add(into, operands_[addition.from], &addition == &additions.back() ? result : into,
          stretch.count);
    }
    stretch.Copy(result, Area(memory_.size()) + stretch.in_chunk);
  }

  void Fetch(const Stretch& stretch) {
    stretch.Copy(Area(memory_.size()) + stretch.in_chunk, stretch.In(sum_.result));
  }

  HostMemory& memory_;
  const Sum& sum_;
  const int64_t chunk_size_;
  // Where each piece begins, and the last ends.
  std::vector<int64_t> starts_{0};
  // Where each term's chunk lies in the shared memory, and the number of this member's first.
  std::vector<Number*> staged_;
  int64_t first_own_ = 0;
  std::vector<Number*> operands_;
  // Where the current chunk begins.
  int64_t chunk_ = 0;
};

}  // namespace

void SumOnHost(HostMemory& memory, const Sum& sum) {
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, sum.result.at(0).scalar_type(), "sum",
                                  [&] { HostSum<scalar_t>(memory, sum).Run(); });
}

}  // namespace lockstep::collective
