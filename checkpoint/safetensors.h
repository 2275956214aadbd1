#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

// The safetensors format: an 8-byte length, that much JSON, and then the tensors' bytes.
namespace lockstep::checkpoint {

// A tensor whose row-major, little-endian bytes belong to someone else.
struct TensorView {
  std::string name;
  std::string dtype;  // As safetensors spells it: "F32", "BF16", "I64" and so on.
  std::vector<int64_t> shape;
  std::string_view bytes;
};

// The bytes of a tensor of this type and shape, or an error if there can be no such tensor.
absl::StatusOr<uint64_t> ByteSize(std::string_view dtype, std::span<const int64_t> shape);

// What a file holds before the bytes of `tensors`, which follow in this order. Only their names,
// types and shapes are read.
std::string EncodeHeader(std::span<const TensorView> tensors,
                         std::map<std::string, std::string> metadata = {});

// The tensors that EncodeHeader described, in the order of their bytes, which are left empty.
absl::StatusOr<std::vector<TensorView>> DecodeHeader(std::string_view header);

// The tensors in a whole file, as views into it.
absl::StatusOr<std::vector<TensorView>> DecodeFile(std::string_view file);

}  // namespace lockstep::checkpoint
