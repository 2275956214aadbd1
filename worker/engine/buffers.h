#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep::engine {

// A model's buffers, such as BatchNorm's statistics, which a forward pass may change.
class Buffers {
 public:
  // `find` gives the tensors that the model has at the moment.
  explicit Buffers(std::function<std::vector<at::Tensor>()> find);

  // Copies the present values aside, and back.
  void Remember();
  void Restore();

  // The buffers' bytes as whole numbers in float32, two bytes to a number. Adding zeros to those
  // changes no bit, so they come through an all-reduce exactly, whatever the buffers' types.
  int64_t packed_size() const { return packed_size_; }
  at::Tensor Pack() const;
  void Unpack(const at::Tensor& packed);

 private:
  std::vector<at::Tensor> Current() const;

  const std::function<std::vector<at::Tensor>()> find_;
  std::vector<at::Tensor> remembered_;
  // One block of bytes, and a view into it for each buffer.
  at::Tensor block_;
  std::vector<at::Tensor> views_;
  int64_t packed_size_ = 0;
};

}  // namespace lockstep::engine
