#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

namespace lockstep::collective {

// Where the members of one generation find each other. Thread-safe.
class Store {
 public:
  virtual ~Store() = default;

  virtual absl::Status Set(const std::string& key, const std::string& value) = 0;
  // Waits up to `timeout` for all keys to be set. With a timeout of zero, NotFound if one is not.
  virtual absl::StatusOr<std::vector<std::string>> Get(const std::vector<std::string>& keys,
                                                       absl::Duration timeout) = 0;
  virtual absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount) = 0;

  // Fails every call, now and later.
  virtual void Cancel() = 0;
};

// Who a trainer is within its generation.
struct Membership {
  int rank = 0;
  int size = 1;
  // The IP address on which it listens for its peers.
  std::string address;
};

// How long members wait for each other while a group forms. A member's death ends the wait sooner.
inline constexpr absl::Duration kConnectTimeout = absl::Seconds(20);

}  // namespace lockstep::collective
