#pragma once

#include <memory>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace lockstep {

// Computes the 128-bit XXH3 hash of a stream of bytes. The hash detects damage and differences at
// memory speed, but not forgery. A Hasher is not thread-safe.
class Hasher {
 public:
  Hasher();

  Hasher& Add(std::string_view bytes);
  // Returns the hash so far as 32 hexadecimal digits, as `xxhsum -H2` prints them.
  std::string Hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace lockstep
