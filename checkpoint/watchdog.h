#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "checkpoint/storage.h"
#include "common/base/status.h"

namespace lockstep::checkpoint {

// Gives up calls to a storage that make no progress. A call into a dead mount cannot be
// interrupted, so each runs on a thread of its own, which is then left behind. Not thread-safe.
class Watchdog {
 public:
  // While `most_stuck` threads that were left behind have not ended, every call fails at once.
  explicit Watchdog(size_t most_stuck) : most_stuck_(most_stuck) {}

  // Returns what `call` does, which is a Status or a StatusOr, or DeadlineExceeded. The call must
  // own all that it uses. `what` names it, as in "writing FILE". A `timeout` of zero is no limit,
  // and another doubles with each call that is given up, in case the storage is only slow.
  template <typename Call, typename Result = std::invoke_result_t<Call, const Progress&>>
  Result Run(std::string_view what, absl::Duration timeout, Call call) {
    const auto result = std::make_shared<std::optional<Result>>();
    RETURN_IF_ERROR(
        Watch(what, timeout, [result, call = std::move(call)](const Progress& progress) {
          result->emplace(call(progress));
        }));
    return std::move(**result);
  }

 private:
  absl::Status Watch(std::string_view what, absl::Duration timeout,
                     std::function<void(const Progress&)> call);

  const size_t most_stuck_;
  std::vector<std::future<void>> stuck_;
  int patience_ = 1;
};

}  // namespace lockstep::checkpoint
