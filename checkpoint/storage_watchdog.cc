#include "checkpoint/storage_watchdog.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include <absl/log/log.h>

#include "common/base/text.h"

namespace lockstep::checkpoint {
namespace {

constexpr absl::Duration kWatchTick = absl::Milliseconds(50);
constexpr int kMaxTimeoutFactor = 16;
// The bytes that a call announces get the time that they need at this rate, on top of the timeout.
constexpr double kSlowestBytesPerSecond = 1e6;

struct Advances {
  std::atomic<int64_t> count = 0;
  std::atomic<uint64_t> next_bytes = 0;
};

bool EndsWithin(const std::future<void>& call, absl::Duration time) {
  return call.wait_for(absl::ToChronoMilliseconds(time)) == std::future_status::ready;
}

}  // namespace

absl::Status StorageWatchdog::Watch(std::string_view what, absl::Duration timeout,
                                    std::function<void(const Progress&)> call) {
  std::erase_if(stuck_, [](const auto& old) { return EndsWithin(old, absl::ZeroDuration()); });
  if (stuck_.size() >= most_stuck_) {
    return absl::DeadlineExceededError(
        absl::StrCat(what, " has to wait for earlier calls, which still hang"));
  }
  const auto advances = std::make_shared<Advances>();
  std::promise<void> promise;
  std::future<void> ended = promise.get_future();
  std::thread([advances, call = std::move(call), promise = std::move(promise)]() mutable {
    try {
      // What the call owns is freed before anybody learns of its end.
      std::exchange(call, nullptr)([&](uint64_t next_bytes) {
        advances->next_bytes = next_bytes;
        ++advances->count;
      });
      promise.set_value();
    } catch (...) {
      promise.set_exception(std::current_exception());
    }
  }).detach();

  // Counting ticks leaves out any time for which the whole process was stopped.
  absl::Duration standstill;
  for (int64_t seen = 0; !EndsWithin(ended, kWatchTick);) {
    const int64_t count = advances->count;
    standstill =
        std::exchange(seen, count) == count ? standstill + kWatchTick : absl::ZeroDuration();
    const absl::Duration transfer =
        absl::Seconds(static_cast<double>(advances->next_bytes) / kSlowestBytesPerSecond);
    if (timeout == absl::ZeroDuration() || standstill < (timeout + transfer) * timeout_factor_)
      continue;
    stuck_.push_back(std::move(ended));
    timeout_factor_ = std::min(2 * timeout_factor_, kMaxTimeoutFactor);
    VLOG(1) << "gave up " << Printable(what) << "; the next try gets " << timeout_factor_
            << " times the timeout";
    return absl::DeadlineExceededError(
        absl::StrCat(what, " made no progress for ", absl::FormatDuration(standstill)));
  }
  ended.get();
  return absl::OkStatus();
}

}  // namespace lockstep::checkpoint
