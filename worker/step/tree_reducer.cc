// The reduction of reproducible mode.
//
// Floating-point addition is commutative but not associative, so a sum's bits depend on its
// bracketing alone. Here that is a fixed binary tree whose leaves are the step's micro-batches. A
// *subtree* is a run of 2^n leaves that begins at a multiple of 2^n. Each trainer sums the largest
// subtrees within its share, and those are the terms of a sum over the group.
//
// Shared memory takes that sum as it is. Otherwise every bucket is cut into one *slice* per
// trainer. An all-to-all brings a trainer its slice of everyone's terms, it finishes the tree for
// that slice, and an all-gather spreads the results.

#include <algorithm>
#include <utility>
#include <vector>

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <absl/functional/function_ref.h>
#include <absl/log/absl_check.h>

#include "common/base/status.h"
#include "worker/state/tensors.h"
#include "worker/step/reducer.h"

namespace lockstep::engine {
namespace {

using collective::Bracketing;
using collective::Operation;
using collective::Pieces;

// Sums subtrees that are pushed from left to right, and joins two as soon as they form a larger
// one. It always adds into the right one, so the total ends up in the last term.
template <typename Term>
class TreeSum {
 public:
  struct Subtree {
    int64_t begin;
    int64_t size;
    Term sum;
  };
  using Add = absl::FunctionRef<void(const Term& into, const Term& from)>;

  void Push(Subtree subtree, Add add) {
    ABSL_CHECK(stack_.empty() || stack_.back().begin + stack_.back().size == subtree.begin)
        << "a micro-batch was skipped or added twice";
    stack_.push_back(std::move(subtree));
    while (stack_.size() > 1 && left().size == stack_.back().size &&
           left().begin % (2 * left().size) == 0) {
      Join(add);
    }
  }

  // Joins the remaining subtrees from the right. There are several if the number of leaves is not a
  // power of two.
  void Close(Add add) {
    while (stack_.size() > 1) Join(add);
  }

  const std::vector<Subtree>& subtrees() const { return stack_; }

 private:
  Subtree& left() { return stack_[stack_.size() - 2]; }

  void Join(Add add) {
    add(stack_.back().sum, left().sum);
    left().size += stack_.back().size;
    left().sum = std::move(stack_.back().sum);
    stack_.pop_back();
  }

  std::vector<Subtree> stack_;
};

void AddPieces(const Pieces& into, const Pieces& from) { at::_foreach_add_(into, from); }

// Returns the additions that finish the tree above each trainer's subtrees.
Bracketing BracketingOf(const Assignment& assignment) {
  Bracketing bracketing;
  const auto note = [&](int into, int from) { bracketing.additions.push_back({into, from}); };
  TreeSum<int> tree;
  for (int rank = 0, term = 0; rank < assignment.trainers(); ++rank) {
    TreeSum<int> share;
    for (int64_t leaf = assignment.ShareOf(rank).begin; leaf < assignment.ShareOf(rank).end;
         ++leaf) {
      share.Push({leaf, 1, 0}, [](int /*into*/, int /*from*/) {});
    }
    bracketing.terms_by_rank.push_back(static_cast<int>(share.subtrees().size()));
    for (const auto& subtree : share.subtrees())
      tree.Push({subtree.begin, subtree.size, term++}, note);
  }
  tree.Close(note);
  return bracketing;
}

class TreeReducer final : public Reducer {
 public:
  explicit TreeReducer(const Context& context)
      : context_(context),
        share_(context.assignment.ShareOf(context.group.rank())),
        bracketing_(BracketingOf(context.assignment)),
        sums_(context.gradients.bucket_count()) {}

  void Backward(int64_t /*micro_batch*/, const at::Tensor& loss, const Scale& scale) override {
    context_.gradients.Backward(loss, scale);
  }

  // Pushes the micro-batch's gradients as a leaf. The last micro-batch's stay in the buckets, which
  // later receive the result.
  void EndMicroBatch(int64_t micro_batch) override {
    Gradients& gradients = context_.gradients;
    const bool last = micro_batch + 1 == share_.end;
    gradients.SealRemaining();
    context_.tail_packer.Write(gradients,
                               last ? context_.report : RankReport{.rank = context_.report.rank});
    for (size_t bucket = 0; bucket < sums_.size(); ++bucket) {
      const Pieces& pieces = gradients.pieces(bucket);
      const bool overwritten = gradients.storage().flat && !last;
      sums_[bucket].Push({micro_batch, 1, overwritten ? Pieces{pieces[0].clone()} : pieces},
                         AddPieces);
    }
    if (last) return;
    gradients.Clear();
    context_.tail_packer.Clear();
  }

  absl::Status Finish() override {
    ABSL_CHECK_EQ(std::ssize(sums_[0].subtrees()),
                  bracketing_.terms_by_rank[context_.group.rank()]);
    context_.gradients.SealRemaining();  // A trainer without a share has sealed nothing yet.
    const at::Tensor idle_reports = StartReportsOfIdleTrainers();
    const bool in_slices = context_.group.size() > 1 && context_.gradients.storage().flat;
    RETURN_IF_ERROR(in_slices ? FinishInSlices() : FinishInMemory());
    if (idle_reports.defined()) context_.gradients.tail().add_(idle_reports);
    return absl::OkStatus();
  }

 private:
  // A trainer without a share has no leaf to carry its report. In a step with such a trainer, this
  // starts a sum of their tails, which changes nothing in the loss or the metrics.
  at::Tensor StartReportsOfIdleTrainers() {
    if (std::ranges::count(bracketing_.terms_by_rank, 0) == 0) return {};
    if (share_.empty()) context_.tail_packer.Write(context_.gradients, context_.report);
    const at::Tensor& tail = context_.gradients.tail();
    at::Tensor reports = share_.empty() ? tail.clone() : at::zeros_like(tail);
    context_.group.Start(Operation::AllReduce(reports));
    return reports;
  }

  absl::Status FinishInMemory() {
    for (size_t bucket = 0; bucket < sums_.size(); ++bucket) {
      if (context_.group.size() == 1) {
        sums_[bucket].Close(AddPieces);
        continue;
      }
      collective::Sum sum{.result = context_.gradients.pieces(bucket), .bracketing = bracketing_};
      for (const auto& subtree : sums_[bucket].subtrees()) sum.terms.push_back(subtree.sum);
      context_.group.Start(Operation::InMemory(std::move(sum)));
    }
    return context_.group.Fence();
  }

  const at::Tensor& Whole(size_t bucket) const { return context_.gradients.pieces(bucket)[0]; }

  int64_t SliceSize(size_t bucket) const {
    return std::max<int64_t>(
        1, RoundUp(Whole(bucket).numel(), context_.group.size()) / context_.group.size());
  }

  absl::Status FinishInSlices() {
    std::vector<at::Tensor> results(sums_.size());
    for (size_t bucket = 0; bucket < sums_.size(); ++bucket) results[bucket] = Scatter(bucket);
    RETURN_IF_ERROR(context_.group.Fence());
    for (size_t bucket = 0; bucket < sums_.size(); ++bucket)
      results[bucket] = Gather(bucket, results[bucket]);
    RETURN_IF_ERROR(context_.group.Fence());
    for (size_t bucket = 0; bucket < sums_.size(); ++bucket) {
      Whole(bucket).copy_(results[bucket].narrow(0, 0, Whole(bucket).numel()));
    }
    return absl::OkStatus();
  }

  // Starts the all-to-all, and returns what will hold this trainer's slice of every term.
  at::Tensor Scatter(size_t bucket) {
    const int64_t world = context_.group.size();
    const int64_t slice = SliceSize(bucket);
    const auto& own = sums_[bucket].subtrees();
    const at::Tensor outgoing = at::zeros({world, std::ssize(own), slice}, Whole(bucket).options());
    const int64_t whole_slices = Whole(bucket).numel() / slice;
    for (int64_t i = 0; i < std::ssize(own); ++i) {
      const at::Tensor rest = own[i].sum[0].slice(0, whole_slices * slice);
      const at::Tensor rows = outgoing.select(1, i);
      rows.slice(0, 0, whole_slices)
          .copy_(own[i].sum[0].slice(0, 0, whole_slices * slice).view({whole_slices, slice}));
      if (rest.numel() > 0) rows[whole_slices].slice(0, 0, rest.numel()).copy_(rest);
    }
    Operation operation{.kind = Operation::Kind::kAllToAll, .input = outgoing.view(-1)};
    operation.input_sizes.assign(world, std::ssize(own) * slice);
    int64_t incoming = 0;
    for (const int terms : bracketing_.terms_by_rank) {
      incoming += operation.output_sizes.emplace_back(terms * slice);
    }
    at::Tensor output = operation.output = at::empty({incoming}, outgoing.options());
    context_.group.Start(std::move(operation));
    return output;
  }

  // Finishes the tree for this trainer's slice, starts the all-gather, and returns its output.
  at::Tensor Gather(size_t bucket, const at::Tensor& incoming) {
    const int64_t slice = SliceSize(bucket);
    const std::vector<at::Tensor> terms = incoming.split(slice);
    for (const auto [into, from] : bracketing_.additions) terms[into].add_(terms[from]);
    at::Tensor output = at::empty({slice * context_.group.size()}, incoming.options());
    context_.group.Start(
        {.kind = Operation::Kind::kAllGather, .output = output, .input = terms.back()});
    return output;
  }

  const Context context_;
  const Share share_;
  const Bracketing bracketing_;
  // This trainer's subtrees, for each bucket.
  std::vector<TreeSum<Pieces>> sums_;
};

}  // namespace

std::unique_ptr<Reducer> MakeTreeReducer(const Reducer::Context& context) {
  return std::make_unique<TreeReducer>(context);
}

}  // namespace lockstep::engine
