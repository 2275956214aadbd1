#include "common/base/hash.h"

#include <absl/log/check.h>
#include <absl/strings/str_format.h>
#include <xxhash.h>

namespace lockstep {

Hasher::Hasher() : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  CHECK(state_ != nullptr);
  XXH3_128bits_reset(state_.get());
}

Hasher& Hasher::Add(std::string_view bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

std::string Hasher::Hex() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  return absl::StrFormat("%016x%016x", hash.high64, hash.low64);
}

}  // namespace lockstep
