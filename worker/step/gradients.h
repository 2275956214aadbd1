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

// What a micro-batch's gradient is multiplied by: a number, or a scalar that is on the device.
using Scale = std::variant<double, at::Tensor>;

// A model's gradients, grouped into a few buckets that are reduced whole.
//
// A bucket holds parameters of one type, and the buckets are numbered in the order in which a
// backward pass fills them. The last ends in a tail of float32 for the caller's own values, which
// thereby need no collective of their own. The operators that this calls are for a whole bucket
// each, so their number does not grow with that of the parameters.
class Gradients {
 public:
  struct Storage {
    // NCCL and Gloo need a bucket in one piece. Its first gradients are then moved there together,
    // and each .grad becomes a view of it, so that later ones accumulate in place and nothing has
    // to be zeroed beforehand. Otherwise each gradient is a piece, and stays where autograd put it.
    bool flat = false;
    int64_t tail_size = 0;
    // The parameters' indices, in the order in which their gradients are expected. Default: from
    // the last to the first.
    std::vector<size_t> order;
  };

  Gradients(std::vector<at::Tensor> parameters, c10::Device device, Storage storage);

  // Whether it was made for these very parameters, as they are now.
  bool IsFor(const std::vector<at::Tensor>& parameters) const;
  const Storage& storage() const { return storage_; }
  size_t bucket_count() const { return buckets_.size(); }
  // Of a sealed bucket. If it is flat, the next step overwrites them.
  const collective::Pieces& pieces(size_t bucket) const { return buckets_[bucket].pieces; }
  const at::Tensor& tail() const { return tail_; }
  // For each parameter, whether it has had a gradient since Clear().
  const std::vector<bool>& used() const { return used_; }
  // For each that has, the sparse dimensions of all those gradients, or 0 if one was dense.
  const std::vector<int64_t>& sparse_dims() const { return sparse_dims_; }
  // The indices of the parameters that the last pass reached, in that order.
  const std::vector<size_t>& arrivals() const { return arrivals_; }

  void Clear();
  // Empties every .grad. Between passes the sums are thus out of the program's reach, and a loss
  // function that calls zero_grad() or backward() meets only its own micro-batch's gradients.
  void Hide();

  // Adds the gradient of `loss`, and what the loss function has left in .grad, times `scale`. Hooks
  // and custom functions see the gradient of `loss` itself, as they do under DDP.
  //
  // With `on_complete`, the buckets must be flat and
  // this is the last pass before Clear(): each bucket but the last is sealed and announced, in
  // order, as soon as the pass has filled it, and must not be touched by anyone else from then on.
  // The stream that is current during that call has waited for all of the bucket's gradients.
  void Backward(const at::Tensor& loss, const Scale& scale,
                std::function<void(size_t)> on_complete = nullptr);

  // Seals the remaining buckets, and returns the index of the first of them. Sealing gives unused
  // parameters -0, which changes no sum.
  size_t SealRest();
  // Of all buckets as they were sealed; a float32 scalar on the device. It is finite only if every
  // gradient is.
  at::Tensor SquaredNorm() const;

  // After the reduction: scales the sums, and gives them to the parameters that anyone used.
  void Publish(const std::vector<bool>& used_anywhere, double scale,
               const std::vector<int64_t>& sparse_dims = {});

  // Changes the storage. If only the tail's size differs, as it does with the number of trainers,
  // flat gradients keep their addresses, which a CUDA graph may have captured.
  void Fit(Storage storage);
  // Moves to new memory, as it must when a failed collective may still write to the old.
  void Reallocate();
  // Zeroes flat buckets, in whose padding a failed collective may have left anything.
  void Wipe();

 private:
  struct Place {
    size_t bucket = 0;
    int64_t offset = 0;
    // Has the parameter's shape.
    at::Tensor gradient;
    // If the buckets are flat, the same memory. The program can point `gradient` elsewhere, by
    // assigning to `.grad.data`.
    at::Tensor home;
    // In the current pass, autograd adds to the sum itself, which is in .grad.
    bool in_grad = false;
    // It has had several gradients in one pass, as a shared one does under reentrant checkpointing,
    // so nothing shows which is its last.
    bool repeats = false;
  };

  struct Bucket {
    at::ScalarType type;
    // If it is flat, and without the tail.
    int64_t size = 0;
    std::vector<size_t> parameters;
    collective::Pieces pieces;
    // The same without the tail.
    collective::Pieces values;
    // If it is flat, its element of `norms_`.
    at::Tensor norm;

    // In the current pass: how many parameters have yet to be reached, those whose gradients are
    // not in the bucket yet, and the streams that have added to any.
    size_t missing = 0;
    std::vector<size_t> outside;
    std::vector<c10::Stream> streams;
  };

  void FillBuckets();
  void CutTail();
  void OnGradient(size_t index);
  void Collect(size_t index, const Scale& scale);
  void Gather(Bucket& bucket);
  void SealNext();

  const std::vector<at::Tensor> parameters_;
  // Their forms and strides when this was made.
  std::vector<std::pair<Form, c10::DimVector>> shapes_;
  const c10::Device device_;
  Storage storage_;
  std::vector<Bucket> buckets_;
  std::vector<Place> places_;
  // If the buckets are flat: all the memory of the last one, and each one's squared norm.
  at::Tensor last_bucket_;
  at::Tensor norms_;
  at::Tensor tail_;

  std::vector<bool> used_;
  std::vector<int64_t> sparse_dims_;
  std::vector<bool> reached_;
  std::vector<size_t> arrivals_;
  size_t sealed_ = 0;
  bool in_backward_ = false;
  // If the current pass computes unscaled gradients, their scale.
  std::optional<Scale> late_scale_;
  std::function<void(size_t)> on_complete_;

  const GradientHooks hooks_;
};

// `loss` in a type that can hold its gradient's scale exactly, as bfloat16 could not.
inline at::Tensor Widened(const at::Tensor& loss) {
  return loss.scalar_type() == at::kDouble ? loss : loss.to(at::kFloat);
}

}  // namespace lockstep::engine
