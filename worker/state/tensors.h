#pragma once

#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "checkpoint/safetensors.h"
#include "lockstep/stateful.h"

// Small helpers for tensors, and conversions between libtorch's tensors and safetensors' bytes.
namespace lockstep::engine {

inline int64_t RoundUp(int64_t count, int64_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

// A tensor's type and shape. The default value stands for an undefined tensor.
struct TensorSpec {
  TensorSpec() = default;
  explicit TensorSpec(const at::Tensor& tensor);
  bool operator==(const TensorSpec&) const = default;

  // Returns a text such as "F32[3, 4]".
  std::string ToString() const;

  at::ScalarType type = at::ScalarType::Undefined;
  c10::DimVector sizes;
};

// Compares two tensors of one type and shape. Unlike equal(), it tells -0 from 0, and finds a NaN
// equal to itself.
bool SameBits(const at::Tensor& one, const at::Tensor& other);

// Returns a view of the bytes of `tensor`, which must be contiguous and on the CPU.
inline std::string_view BytesOf(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

// Returns a uint8 tensor with a copy of `bytes`.
at::Tensor CopyOfBytes(std::string_view bytes);

// Returns a tensor's name, type and shape as safetensors writes them, without its bytes. Fails the
// job if safetensors cannot hold the tensor.
checkpoint::TensorView DescribeTensor(const std::string& name, const at::Tensor& tensor);

// EncodeTensors() returns a whole safetensors file, and DecodeTensors() copies of the tensors in
// one.
std::string EncodeTensors(const StateDict& tensors);
absl::StatusOr<StateDict> DecodeTensors(std::string_view file);

}  // namespace lockstep::engine
