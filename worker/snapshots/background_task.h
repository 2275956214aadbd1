#pragma once

#include <sys/eventfd.h>

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <thread>
#include <utility>

#include "common/os/files.h"

namespace lockstep::snapshots {

// A BackgroundTask runs one piece of slow work at a time on a thread of its own. Nothing ever waits
// for that thread, since a storage can hang for good. So the work must own all that it uses. The
// class is not thread-safe.
class BackgroundTask {
 public:
  // The work returns what is left to do with its result, which Finish() then does.
  using Sequel = std::function<void()>;

  // The eventfd `wake` becomes readable whenever work has ended.
  explicit BackgroundTask(std::shared_ptr<const Descriptor> wake) : wake_(std::move(wake)) {}

  bool busy() const { return sequel_.valid(); }

  void Start(std::function<Sequel()> work) {
    std::promise<Sequel> promise;
    sequel_ = promise.get_future();
    std::thread([work = std::move(work), promise = std::move(promise), wake = wake_]() mutable {
      promise.set_value(work());
      eventfd_write(wake->get(), 1);
    }).detach();
  }

  // Runs the sequel on the caller's thread, if the work has ended.
  void Finish() {
    if (busy() && sequel_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
      sequel_.get()();
  }

 private:
  std::shared_ptr<const Descriptor> wake_;
  std::future<Sequel> sequel_;
};

}  // namespace lockstep::snapshots
