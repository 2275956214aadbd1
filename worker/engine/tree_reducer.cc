// The reduction of reproducible mode.
//
// Floating-point addition is commutative but not associative, so a sum's bits depend on its
// bracketing alone. Here that is a fixed binary tree whose leaves are the step's micro-batches. A
// *subtree* is a run of 2^n leaves that begins at a multiple of 2^n. Each trainer sums the largest
// subtrees within its share. Every bucket is then cut into one *slice* per trainer. An all-to-all
// brings a trainer its slice of everyone's subtrees, it finishes the tree for that slice, and an
// all-gather spreads the results.

#include <vector>

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "common/status.h"
#include "worker/engine/reducer.h"
#include "worker/engine/sampler.h"

namespace lockstep::engine {
namespace {

using collective::Operation;

// Sums subtrees that are pushed from left to right, joining two as soon as they form a larger one.
class TreeSum {
 public:
  struct Subtree {
    int64_t begin;
    int64_t size;
    // Undefined when only the shape of the tree is wanted.
    at::Tensor sum;
  };

  // Takes over `subtree.sum` and may add to it. If it is `borrowed`, it is only read or copied.
  void Push(Subtree subtree, bool borrowed = false) {
    while (!stack_.empty() && stack_.back().size == subtree.size &&
           stack_.back().begin % (2 * subtree.size) == 0) {
      if (subtree.sum.defined()) stack_.back().sum.add_(subtree.sum);
      subtree = {stack_.back().begin, 2 * subtree.size, stack_.back().sum};
      stack_.pop_back();
      borrowed = false;
    }
    if (borrowed) subtree.sum = subtree.sum.clone();
    stack_.push_back(std::move(subtree));
  }

  const std::vector<Subtree>& subtrees() const { return stack_; }

  // If the leaves are no power of two, the subtrees that remain are joined from the right.
  at::Tensor Total() {
    for (; stack_.size() > 1; stack_.pop_back()) {
      stack_[stack_.size() - 2].sum.add_(stack_.back().sum);
    }
    return stack_[0].sum;
  }

 private:
  std::vector<Subtree> stack_;
};

std::vector<TreeSum::Subtree> SubtreesOf(Share share) {
  TreeSum shape;
  for (int64_t leaf = share.begin; leaf < share.end; ++leaf) shape.Push({.begin = leaf, .size = 1});
  return shape.subtrees();
}

class TreeReducer final : public Reducer {
 public:
  explicit TreeReducer(const Context& context)
      : context_(context), sums_(context.gradients.buckets().size()) {
    for (int rank = 0; rank < context.group.size(); ++rank) {
      subtrees_.push_back(SubtreesOf(ShareOf(context.micro_batches, rank, context.group.size())));
    }
    last_ = ShareOf(context.micro_batches, context.group.rank(), context.group.size()).end - 1;
  }

  void Backward(int64_t /*micro_batch*/, const at::Tensor& loss, double scale) override {
    context_.gradients.Backward(loss, scale);
  }

  void EndMicroBatch(int64_t micro_batch) override {
    context_.gradients.SealRest();
    context_.tally.Write(context_.gradients, context_.group.rank(), context_.halt);
    for (size_t bucket = 0; bucket < sums_.size(); ++bucket) {
      sums_[bucket].Push({micro_batch, 1, context_.gradients.buckets()[bucket]},
                         /*borrowed=*/micro_batch != last_);
    }
    context_.gradients.Clear();
    context_.tally.Clear();
  }

  absl::Status Finish() override {
    const std::vector<at::Tensor>& buckets = context_.gradients.buckets();
    std::vector<at::Tensor> results;
    if (context_.group.size() == 1) {
      for (TreeSum& sum : sums_) results.push_back(sum.Total());
    } else {
      for (size_t bucket = 0; bucket < buckets.size(); ++bucket) results.push_back(Scatter(bucket));
      RETURN_IF_ERROR(context_.group.Wait());
      for (size_t bucket = 0; bucket < buckets.size(); ++bucket) {
        results[bucket] = Gather(bucket, results[bucket]);
      }
    }
    RETURN_IF_ERROR(context_.group.Wait());
    for (size_t bucket = 0; bucket < buckets.size(); ++bucket) {
      buckets[bucket].copy_(results[bucket].narrow(0, 0, buckets[bucket].numel()));
    }
    return absl::OkStatus();
  }

 private:
  int64_t SliceSize(size_t bucket) const {
    return (context_.gradients.buckets()[bucket].numel() + context_.group.size() - 1) /
           context_.group.size();
  }

  // Starts the all-to-all, and returns what will hold this trainer's slice of every subtree.
  at::Tensor Scatter(size_t bucket) {
    const at::Tensor& whole = context_.gradients.buckets()[bucket];
    const int64_t world = context_.group.size();
    const int64_t slice = SliceSize(bucket);
    const auto& own = sums_[bucket].subtrees();
    const at::Tensor outgoing = at::zeros({world, std::ssize(own), slice}, whole.options());
    for (int64_t i = 0; i < std::ssize(own); ++i) {
      const std::vector<at::Tensor> slices = own[i].sum.split(slice);
      for (int64_t rank = 0; rank < std::ssize(slices); ++rank) {
        outgoing[rank][i].narrow(0, 0, slices[rank].numel()).copy_(slices[rank]);
      }
    }
    Operation operation{.kind = Operation::Kind::kAllToAll, .input = outgoing.view(-1)};
    operation.input_sizes.assign(world, std::ssize(own) * slice);
    int64_t incoming = 0;
    for (const auto& theirs : subtrees_) {
      incoming += operation.output_sizes.emplace_back(std::ssize(theirs) * slice);
    }
    at::Tensor output = operation.output = at::empty({incoming}, whole.options());
    context_.group.Start(std::move(operation));
    return output;
  }

  // Finishes the tree for this trainer's slice, starts the all-gather, and returns its output.
  at::Tensor Gather(size_t bucket, const at::Tensor& incoming) {
    const int64_t slice = SliceSize(bucket);
    TreeSum tree;
    int64_t offset = 0;
    for (const auto& theirs : subtrees_) {
      for (const TreeSum::Subtree& subtree : theirs) {
        tree.Push({subtree.begin, subtree.size, incoming.narrow(0, offset, slice)});
        offset += slice;
      }
    }
    at::Tensor output = at::empty({slice * context_.group.size()}, incoming.options());
    context_.group.Start(
        {.kind = Operation::Kind::kAllGather, .output = output, .input = tree.Total()});
    return output;
  }

  const Context context_;
  int64_t last_ = 0;
  // This trainer's subtrees for each bucket, and the shape of each rank's.
  std::vector<TreeSum> sums_;
  std::vector<std::vector<TreeSum::Subtree>> subtrees_;
};

}  // namespace

std::unique_ptr<Reducer> MakeTreeReducer(const Reducer::Context& context) {
  return std::make_unique<TreeReducer>(context);
}

}  // namespace lockstep::engine
