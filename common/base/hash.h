#pragma once

#include <memory>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace lockstep {

// XXH3 with 128 bits. It detects damage and difference at memory speed, but not forgery.
class Hasher {
 public:
  Hasher();

  Hasher& Add(std::string_view bytes);
  // 32 hexadecimal digits, as `xxhsum -H2` prints them.
  std::string Hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace lockstep
