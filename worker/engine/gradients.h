#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "worker/collective/backend.h"

namespace lockstep::engine {

// A model's gradients, grouped into a few buckets that are reduced whole.
//
// Parameters fill the buckets in reverse order, which is roughly the order in which backward
// reaches them. The last bucket ends in a tail of float32 for the caller's own values, which
// thereby need no collective of their own.
class Gradients {
 public:
  struct Storage {
    bool operator==(const Storage&) const = default;

    // NCCL and Gloo need a bucket in one piece. A hook then moves a parameter's first gradient
    // there and makes .grad a view of that, so later ones accumulate in place and nothing has to be
    // zeroed beforehand. Otherwise each gradient is a piece, and stays where autograd put it.
    bool flat = false;
    int64_t tail_size = 0;
  };

  Gradients(std::vector<at::Tensor> parameters, c10::Device device, Storage storage);
  Gradients(const Gradients&) = delete;
  Gradients& operator=(const Gradients&) = delete;
  ~Gradients();

  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  const Storage& storage() const { return storage_; }
  size_t bucket_count() const { return buckets_.size(); }
  // Of a sealed bucket. If it is flat, the next step overwrites them.
  const collective::Pieces& pieces(size_t bucket) const { return buckets_[bucket].pieces; }
  const at::Tensor& tail() const { return tail_; }
  // For each parameter, whether it has had a gradient since Clear().
  const std::vector<bool>& used() const { return used_; }

  void Clear();

  // Adds the gradient of `loss` times `scale`. With `on_complete`, the buckets must be flat and
  // this is the last pass before Clear(): each bucket but the last is sealed and announced, in
  // order, as soon as the pass has filled it, and must not be touched by anyone else from then on.
  void Backward(const at::Tensor& loss, double scale,
                std::function<void(size_t)> on_complete = nullptr);

  // Seals the remaining buckets, and returns the index of the first of them. Sealing gives unused
  // parameters zeros, and adds to squared_norm().
  size_t SealRest();
  // Of the sealed buckets; a scalar on the device. It is finite only if every gradient is.
  const at::Tensor& squared_norm() const { return squared_norm_; }

  // After the reduction: scales the sums, and gives them to the parameters that anyone used.
  void Publish(const std::vector<bool>& used_anywhere, double scale);

  // Moves to new memory, as it must when a failed collective may still write to the old.
  void Reallocate(Storage storage);

 private:
  struct Place {
    size_t bucket = 0;
    int64_t offset = 0;
    // Has the parameter's shape.
    at::Tensor gradient;
    // It has had several gradients in one pass, as a shared one does under reentrant checkpointing,
    // so nothing shows which is its last.
    bool repeats = false;
  };

  struct Bucket {
    at::ScalarType type;
    // If it is flat, and without the tail.
    int64_t size = 0;
    std::vector<size_t> parameters;
    // Those that the current pass has yet to reach.
    size_t missing = 0;
    collective::Pieces pieces;
    // The same without the tail.
    collective::Pieces values;
  };

  void Hide();
  void OnGradient(size_t index);
  void SealNext();

  const std::vector<at::Tensor> parameters_;
  const c10::Device device_;
  Storage storage_;
  std::vector<Bucket> buckets_;
  std::vector<Place> places_;
  at::Tensor tail_;
  std::vector<std::function<void()>> unhook_;

  std::vector<bool> used_;
  std::vector<bool> reached_;
  size_t sealed_ = 0;
  at::Tensor squared_norm_;
  bool in_backward_ = false;
  std::function<void(size_t)> on_complete_;
};

}  // namespace lockstep::engine
