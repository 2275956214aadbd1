#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

// This file encodes and decodes the safetensors format: an 8-byte length, that much JSON, and then
// the tensors' bytes. The format's own library is written in Rust, and has no C++ interface.
namespace lockstep::checkpoint {

// A TensorView describes a tensor, but does not own its row-major, little-endian bytes.
struct TensorView {
  std::string name;
  // The type is spelled as in safetensors: "F32", "BF16", "I64" and so on.
  std::string dtype;
  std::vector<int64_t> shape;
  std::string_view bytes;
};

// Returns the size of a tensor of this type and shape, or an error if there can be no such tensor.
absl::StatusOr<uint64_t> ByteSize(std::string_view dtype, std::span<const int64_t> shape);

// Returns what a file holds before the bytes of `tensors`, which must follow in this order. Only
// their names, types and shapes are read.
std::string EncodeHeader(std::span<const TensorView> tensors,
                         std::map<std::string, std::string> metadata = {});

// Returns the tensors that a header describes, in the order of their bytes. Their `bytes` are
// empty.
absl::StatusOr<std::vector<TensorView>> DecodeHeader(std::string_view header);

// Returns the tensors in a whole file, as views into `file`.
absl::StatusOr<std::vector<TensorView>> DecodeFile(std::string_view file);

}  // namespace lockstep::checkpoint
