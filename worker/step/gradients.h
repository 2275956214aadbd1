#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include "worker/collective/backend.h"
#include "worker/state/tensors.h"
#include "worker/step/autograd_graph.h"

namespace lockstep::engine {

// The factor of a micro-batch's gradient: a number, or a scalar tensor on the device.
using Scale = std::variant<double, at::Tensor>;

// Accumulates a model's gradients over a step's micro-batches, and groups them for the reduction.
//
// - A *bucket* holds the gradients of some parameters of one type, and is reduced whole. Buckets
//   are numbered in the order in which a backward pass fills them.
// - A *piece* is one dense tensor of a bucket. A *flat* bucket is a single piece.
// - The *tail* is a run of float32 at the end of the last bucket. It carries the caller's own
//   values, which thus need no collective of their own (see TailPacker).
// - To *seal* a bucket is to declare that it gets no more gradients, so that it can be reduced.
//
// A step calls Clear(), Backward() for each micro-batch, and SealRemaining(). The caller then
// reduces the pieces, and calls Publish(). Each operator that this class calls works on a whole
// bucket, so their number does not grow with the number of parameters.
//
// Not thread-safe. During Backward(), autograd's threads call into it one at a time.
class Gradients {
 public:
  struct Storage {
    // NCCL and Gloo need flat buckets. A flat bucket's first gradients are copied into it together,
    // and each .grad then becomes a view of the bucket, so that later gradients accumulate in place
    // and nothing has to be zeroed beforehand. Without `flat`, each gradient is a piece of its own,
    // and stays where autograd put it.
    bool flat = false;
    int64_t tail_size = 0;
    // The parameters' indices, in the order in which their gradients are expected. If it is empty,
    // they are expected from the last to the first.
    std::vector<size_t> order;
  };

  Gradients(std::vector<at::Tensor> parameters, c10::Device device, Storage storage);

  // Returns whether this object was made for these very parameters, with their present types and
  // shapes.
  bool Matches(const std::vector<at::Tensor>& parameters) const;
  const Storage& storage() const { return storage_; }
  size_t bucket_count() const { return buckets_.size(); }
  // Returns the pieces of a sealed bucket. The next step overwrites those of a flat one.
  const collective::Pieces& pieces(size_t bucket) const { return buckets_[bucket].pieces; }
  const at::Tensor& tail() const { return tail_; }
  // Tells for each parameter whether it has had a gradient since Clear().
  const std::vector<bool>& used() const { return used_; }
  // Gives for each used parameter the number of sparse dimensions of its gradients, or 0 if any of
  // them was dense.
  const std::vector<int64_t>& sparse_dims() const { return sparse_dims_; }
  // Returns the indices of the parameters that the last pass reached, in the order in which it did.
  const std::vector<size_t>& ready_order() const { return ready_order_; }

  // Forgets the accumulated gradients, and unseals all buckets.
  void Clear();
  // Sets every .grad to None. Between passes the sums are thus out of the program's reach, and a
  // loss function that calls zero_grad() or backward() meets only its own micro-batch's gradients.
  void ResetGradFields();
  // Makes all of the parameters require gradients again.
  void Unfreeze();

  // Adds the gradient of `loss`, and whatever the loss function has left in .grad, times `scale`.
  // Hooks and custom functions see the unscaled gradient of `loss`, as they do under DDP.
  //
  // With `on_complete`, the buckets must be flat, and this must be the last pass before Clear().
  // Each bucket but the last is then sealed and passed to `on_complete`, in order, as soon as the
  // pass has filled it, and nobody else may touch it from then on. The stream that is current
  // during that call has waited for all of the bucket's gradients.
  void Backward(const at::Tensor& loss, const Scale& scale,
                std::function<void(size_t)> on_complete = nullptr);

  // Seals the remaining buckets, and returns the index of the first of them. Sealing gives unused
  // parameters -0, which changes no sum.
  size_t SealRemaining();
  // Returns the squared norm of all buckets as they were sealed, as a float32 scalar on the device.
  // It is finite only if every gradient is.
  at::Tensor SquaredNorm() const;

  // Call this after the reduction. Scales the sums, and makes them the .grad of the parameters that
  // any trainer used.
  void Publish(const std::vector<bool>& used_anywhere, double scale,
               const std::vector<int64_t>& sparse_dims = {});

  // Changes the storage. If only the tail's size differs, as it does with the number of trainers,
  // flat gradients keep their addresses, which a CUDA graph may have captured.
  void Reconfigure(Storage storage);
  // Moves the buckets to new memory, which is needed when a failed collective may still write to
  // the old.
  void Reallocate();
  // Zeroes flat buckets, in whose padding a failed collective may have left anything.
  void ZeroBuckets();

 private:
  // Where one parameter's gradient is accumulated.
  struct Placement {
    size_t bucket = 0;
    int64_t offset = 0;
    // The accumulated gradient, which has the parameter's shape.
    at::Tensor gradient;
    // The parameter's part of a flat bucket. `gradient` is the same memory, unless the program has
    // pointed it elsewhere by assigning to `.grad.data`.
    at::Tensor bucket_view;
    // True if the sum is in .grad during the current pass, so that autograd adds to it directly.
    bool in_grad = false;
    // True if the parameter has had several gradients in one pass, as a shared one does under
    // reentrant checkpointing. Nothing then shows which gradient is its last.
    bool repeats = false;
  };

  struct Bucket {
    at::ScalarType type;
    // The number of elements in a flat bucket, without the tail.
    int64_t size = 0;
    std::vector<size_t> parameters;
    collective::Pieces pieces;
    // The pieces without the tail.
    collective::Pieces values;
    // A flat bucket's element of `norms_`.
    at::Tensor norm;

    // These describe the current pass: how many parameters it has yet to reach, the parameters
    // whose gradients are not in the bucket yet, and the streams that have added to any gradient.
    size_t pending = 0;
    std::vector<size_t> ungathered;
    std::vector<c10::Stream> streams;
  };

  void AssignBuckets();
  void ResizeTail();
  void OnGradient(size_t index);
  void Collect(size_t index, const Scale& scale);
  void Gather(Bucket& bucket);
  void SealNext();

  const std::vector<at::Tensor> parameters_;
  // The parameters' specs and strides at construction.
  std::vector<std::pair<TensorSpec, c10::DimVector>> shapes_;
  const c10::Device device_;
  Storage storage_;
  std::vector<Bucket> buckets_;
  std::vector<Placement> placements_;
  // With flat buckets, these hold all the memory of the last one, and each one's squared norm.
  at::Tensor last_bucket_;
  at::Tensor norms_;
  at::Tensor tail_;

  std::vector<bool> used_;
  std::vector<int64_t> sparse_dims_;
  std::vector<bool> reached_;
  std::vector<size_t> ready_order_;
  // The buckets before this index are sealed.
  size_t sealed_ = 0;
  bool in_backward_ = false;
  // This is set if the current pass computes unscaled gradients, which are scaled as they are
  // collected.
  std::optional<Scale> late_scale_;
  std::function<void(size_t)> on_complete_;

  const GradientHooks hooks_;
};

// Returns `loss` in a type that can hold its gradient's scale exactly, which bfloat16 cannot.
inline at::Tensor Widened(const at::Tensor& loss) {
  return loss.scalar_type() == at::kDouble ? loss : loss.to(at::kFloat);
}

}  // namespace lockstep::engine
