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
#include "worker/data/source.h"

namespace lockstep::engine {

// Loads batches a little ahead of their use, on a thread of its own. For a GPU it pins each and
// copies it on a side stream, so that the copy overlaps the previous batch's kernels.
class Prefetcher final : public Feed {
 public:
  Prefetcher(const Dataset& data, c10::Device device, Plan plan);
  ~Prefetcher() override;

  // Holds a Batch, which is ready for the caller's stream.
  Loaded Next() override;

 private:
  struct Item {
    Batch batch;
    int64_t samples = 0;
    std::shared_ptr<c10::Event> copied;
    std::exception_ptr error;
  };

  void Run(const Plan& plan);
  Item Load(const Picks& picks) const;

  const Dataset& data_;
  const c10::Device device_;
  absl::Mutex mutex_;
  std::deque<Item> ready_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

class DatasetSource final : public Source {
 public:
  // `data` must outlive the source and its feeds.
  DatasetSource(const Dataset& data, c10::Device device) : data_(data), device_(device) {}

  int64_t size() const override { return data_.size(); }
  std::unique_ptr<Feed> Open(Plan plan) override {
    return std::make_unique<Prefetcher>(data_, device_, std::move(plan));
  }

 private:
  const Dataset& data_;
  const c10::Device device_;
};

}  // namespace lockstep::engine
