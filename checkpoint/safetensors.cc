#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <utility>

#include <nlohmann/json.hpp>

#include "common/base/status.h"

namespace lockstep::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kLengthBytes = 8;
constexpr char kMetadataKey[] = "__metadata__";

absl::StatusOr<size_t> HeaderSize(std::string_view file) {
  uint64_t length = 0;
  if (file.size() >= kLengthBytes) std::memcpy(&length, file.data(), kLengthBytes);
  if (file.size() < kLengthBytes || length > file.size() - kLengthBytes) {
    return absl::DataLossError("the header is cut short");
  }
  return kLengthBytes + length;
}

}  // namespace

absl::StatusOr<uint64_t> ByteSize(std::string_view dtype, std::span<const int64_t> shape) {
  static const auto& widths = *new std::map<std::string_view, uint64_t>{
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},   {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"I16", 2},
      {"U16", 2},  {"F16", 2}, {"BF16", 2}, {"I32", 4},     {"U32", 4},     {"F32", 4},
      {"I64", 8},  {"U64", 8}, {"F64", 8},  {"C64", 8}};
  const auto width = widths.find(dtype);
  if (width == widths.end()) return absl::DataLossError(absl::StrCat("unknown type ", dtype));
  uint64_t size = width->second;
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(size, extent, &size)) {
      return absl::DataLossError("impossible shape");
    }
  }
  return size;
}

std::string EncodeHeader(std::span<const TensorView> tensors,
                         std::map<std::string, std::string> metadata) {
  // transformers refuses a file that does not say which framework wrote it.
  metadata["format"] = "pt";
  nlohmann::json header = {{kMetadataKey, metadata}};
  uint64_t offset = 0;
  for (const TensorView& tensor : tensors) {
    const uint64_t end = offset + ByteSize(tensor.dtype, tensor.shape).value();
    header[tensor.name] = {
        {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string json = header.dump();
  json.append(-json.size() % 8, ' ');  // The padding aligns the first tensor.
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{json.size()});
  return std::string(length.begin(), length.end()) + json;
}

absl::StatusOr<std::vector<TensorView>> DecodeHeader(std::string_view header) {
  ASSIGN_OR_RETURN(const size_t size, HeaderSize(header));
  using Extent = std::pair<uint64_t, uint64_t>;
  std::multimap<Extent, TensorView> by_extent;
  try {
    const auto json = nlohmann::json::parse(header.substr(kLengthBytes, size - kLengthBytes));
    for (const auto& [name, entry] : json.items()) {
      if (name == kMetadataKey) continue;
      by_extent.emplace(entry.at("data_offsets").get<Extent>(),
                        TensorView{.name = name,
                                   .dtype = entry.at("dtype").get<std::string>(),
                                   .shape = entry.at("shape").get<std::vector<int64_t>>()});
    }
  } catch (const nlohmann::json::exception&) {
    return absl::DataLossError("the header is not that of a safetensors file");
  }
  std::vector<TensorView> tensors;
  uint64_t offset = 0;
  for (auto& [extent, tensor] : by_extent) {
    ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(tensor.dtype, tensor.shape));
    if (extent.first != offset || extent.second < offset || extent.second - offset != bytes) {
      return absl::DataLossError(
          absl::StrCat("the offsets of ", tensor.name, " don't fit its shape"));
    }
    offset = extent.second;
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

absl::StatusOr<std::vector<TensorView>> DecodeFile(std::string_view file) {
  ASSIGN_OR_RETURN(std::vector<TensorView> tensors, DecodeHeader(file));
  file.remove_prefix(*HeaderSize(file));
  for (TensorView& tensor : tensors) {
    const uint64_t size = *ByteSize(tensor.dtype, tensor.shape);
    if (size > file.size()) return absl::DataLossError(absl::StrCat(tensor.name, " is cut short"));
    tensor.bytes = file.substr(0, size);
    file.remove_prefix(size);
  }
  if (!file.empty()) return absl::DataLossError("bytes follow the last tensor");
  return tensors;
}

}  // namespace lockstep::checkpoint
