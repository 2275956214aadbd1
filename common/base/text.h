#pragma once

#include <string>
#include <string_view>

// These helpers turn arbitrary bytes into text that is safe to send and to print.
namespace lockstep {

// Returns `bytes` with U+FFFD for each byte that is not part of valid UTF-8. Protobuf strings and
// JSON accept only valid UTF-8.
std::string ValidUtf8(std::string_view bytes);

// Returns ValidUtf8(bytes) with control characters written as escapes, so that the text stays on
// one line and cannot steer a terminal.
std::string Printable(std::string_view bytes);

// Returns the first `limit` bytes of `text`, as valid UTF-8.
inline std::string Clipped(std::string_view text, size_t limit) {
  return ValidUtf8(text.substr(0, limit));
}

}  // namespace lockstep
