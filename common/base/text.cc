#include "common/base/text.h"

#include <utf8_validity.h>

#include <algorithm>
#include <cstdint>

#include <absl/strings/str_cat.h>

namespace lockstep {

std::string ValidUtf8(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  while (!bytes.empty()) {
    const size_t length = utf8_range::SpanStructurallyValid(bytes);
    text += length == 0 ? "\uFFFD" : bytes.substr(0, length);
    bytes.remove_prefix(std::max<size_t>(length, 1));
  }
  return text;
}

std::string Printable(std::string_view bytes) {
  const std::string text = ValidUtf8(bytes);
  std::string printable;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<uint8_t>(text[i]);
    // The C1 control characters, U+0080 to U+009F, take two bytes.
    const bool c1_control = byte == 0xC2 && static_cast<uint8_t>(text[i + 1]) < 0xA0;
    if (byte == '\n' || byte == '\r') {
      printable += byte == '\n' ? "\\n" : "\\r";
    } else if (c1_control || byte < 0x20 || byte == 0x7F) {
      absl::StrAppend(
          &printable, "\\x",
          absl::Hex(c1_control ? static_cast<uint8_t>(text[++i]) : byte, absl::kZeroPad2));
    } else {
      printable += text[i];
    }
  }
  return printable;
}

}  // namespace lockstep
