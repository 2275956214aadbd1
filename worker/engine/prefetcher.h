#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include <absl/synchronization/mutex.h>
#include <c10/core/Event.h>

#include "lockstep/data.h"

namespace lockstep::engine {

// Loads batches a little ahead of their use, on a thread of its own. For a GPU it pins each and
// copies it on a side stream, so that the copy overlaps the previous batch's kernels.
class Prefetcher {
 public:
  // Gives the samples of each batch in turn, and then none. It is called on the prefetcher's
  // thread.
  using Plan = std::function<std::vector<int64_t>()>;

  struct Loaded {
    Batch batch;
    int64_t samples = 0;
  };

  Prefetcher(const Dataset& data, c10::Device device, Plan plan);
  ~Prefetcher();

  // The plan's next batch, ready for the caller's stream. Rethrows what loading it threw.
  Loaded Next();

 private:
  struct Item {
    Loaded loaded;
    std::unique_ptr<c10::Event> copied;
    std::exception_ptr error;
  };

  void Run(const Plan& plan);
  Item Load(const std::vector<int64_t>& samples) const;

  const Dataset& data_;
  const c10::Device device_;
  absl::Mutex mutex_;
  std::deque<Item> ready_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace lockstep::engine
