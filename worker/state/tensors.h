#pragma once

#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "checkpoint/safetensors.h"
#include "lockstep/stateful.h"

// Between libtorch's tensors and safetensors' bytes.
namespace lockstep::engine {

inline int64_t RoundUp(int64_t count, int64_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

// A tensor's type and shape. An undefined tensor has the default.
struct Form {
  Form() = default;
  explicit Form(const at::Tensor& tensor);
  bool operator==(const Form&) const = default;

  // As in "F32[3, 4]".
  std::string ToString() const;

  at::ScalarType type = at::ScalarType::Undefined;
  c10::DimVector sizes;
};

// Unlike equal(), it tells -0 from 0 and takes a NaN for itself. Both must be of one form.
bool SameBits(const at::Tensor& one, const at::Tensor& other);

// `tensor` must be contiguous, and on the CPU.
inline std::string_view BytesOf(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

// A tensor of uint8 with a copy of `bytes`.
at::Tensor CopyOfBytes(std::string_view bytes);

// A tensor's name, type and shape as safetensors writes them, without its bytes.
checkpoint::TensorView DescribeTensor(const std::string& name, const at::Tensor& tensor);

// A whole safetensors file, and copies of the tensors in one.
std::string EncodeTensors(const StateDict& tensors);
absl::StatusOr<StateDict> DecodeTensors(std::string_view file);

}  // namespace lockstep::engine
