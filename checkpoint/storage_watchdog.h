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

// Abandons calls to a storage that make no progress. A call into a dead mount cannot be
// interrupted, so each call runs on a thread of its own, which is left behind if it hangs. The
// class is not thread-safe.
class StorageWatchdog {
 public:
  // While `most_stuck` abandoned calls have not ended, every new call fails at once.
  explicit StorageWatchdog(size_t most_stuck) : most_stuck_(most_stuck) {}

  // Returns the Status or StatusOr that `call` returns, or DeadlineExceeded if it is abandoned. The
  // call must own all that it uses, since it may outlive its caller. `what` names it, as in
  // "writing FILE". A `timeout` of zero sets no limit. Any other doubles with each abandoned call,
  // in case the storage is only slow.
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
  int timeout_factor_ = 1;
};

}  // namespace lockstep::checkpoint
