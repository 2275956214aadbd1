#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include <c10/core/ScalarType.h>

// Converts between libtorch's scalar types and the names that safetensors gives them.
namespace lockstep {

using TypeName = std::pair<c10::ScalarType, std::string_view>;
inline constexpr auto kTypeNames = std::to_array<TypeName>({{c10::kBool, "BOOL"},
                                                            {c10::kByte, "U8"},
                                                            {c10::kChar, "I8"},
                                                            {c10::kShort, "I16"},
                                                            {c10::kInt, "I32"},
                                                            {c10::kLong, "I64"},
                                                            {c10::kUInt16, "U16"},
                                                            {c10::kUInt32, "U32"},
                                                            {c10::kUInt64, "U64"},
                                                            {c10::kHalf, "F16"},
                                                            {c10::kBFloat16, "BF16"},
                                                            {c10::kFloat, "F32"},
                                                            {c10::kDouble, "F64"},
                                                            {c10::kComplexFloat, "C64"},
                                                            {c10::kFloat8_e4m3fn, "F8_E4M3"},
                                                            {c10::kFloat8_e5m2, "F8_E5M2"}});

inline std::optional<std::string_view> NameOfType(c10::ScalarType type) {
  const auto* found = std::ranges::find(kTypeNames, type, &TypeName::first);
  return found == kTypeNames.end() ? std::nullopt : std::optional(found->second);
}

// Accepts every name that checkpoint::ByteSize() does, and throws for any other.
inline c10::ScalarType TypeNamed(std::string_view name) {
  const auto* found = std::ranges::find(kTypeNames, name, &TypeName::second);
  TORCH_CHECK(found != kTypeNames.end(), "unknown type ", name);
  return found->first;
}

}  // namespace lockstep
