#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/functional/function_ref.h>

namespace lockstep::engine {

// Returns the bytes of a tensor that has no gaps, in the order in which they lie in memory.
at::Tensor AsBytes(const at::Tensor& dense);

// Reads or writes a list of tensors as one stream of bytes.
class ByteStream {
 public:
  explicit ByteStream(std::vector<at::Tensor> tensors) : tensors_(std::move(tensors)) {}

  // Past the stream's end, `chunk` gets zeros.
  void Read(const at::Tensor& chunk);
  void Write(const at::Tensor& chunk);

 private:
  // Calls `copy` with each next piece of the stream and the piece of `chunk` that matches it.
  // Returns how many bytes that covered.
  int64_t Advance(const at::Tensor& chunk,
                  absl::FunctionRef<void(const at::Tensor&, const at::Tensor&)> copy);

  std::vector<at::Tensor> tensors_;
  size_t next_ = 0;
  at::Tensor rest_;
};

}  // namespace lockstep::engine
