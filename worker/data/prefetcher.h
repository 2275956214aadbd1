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

// Loads batches from a C++ Dataset.
namespace lockstep::engine {

// Loads batches a little ahead of their use, on a thread that it owns. For a GPU it pins each batch
// and copies it on a side stream, so that the copy overlaps the previous batch's kernels. One
// thread at a time may call Next().
class Prefetcher final : public BatchIterator {
 public:
  // `data` must outlive the prefetcher.
  Prefetcher(const Dataset& data, c10::Device device, BatchSampler sampler);
  ~Prefetcher() override;

  // The result holds a Batch, which is ready for the caller's stream.
  LoadedBatch Next() override;

 private:
  struct Item {
    Batch batch;
    int64_t samples = 0;
    std::shared_ptr<c10::Event> copied;
    std::exception_ptr error;
  };

  void Run(const BatchSampler& sampler);
  Item Load(const BatchIndices& selection) const;

  const Dataset& data_;
  const c10::Device device_;
  absl::Mutex mutex_;
  std::deque<Item> ready_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

class DatasetSource final : public DataSource {
 public:
  // `data` must outlive the source and its iterators.
  DatasetSource(const Dataset& data, c10::Device device) : data_(data), device_(device) {}

  int64_t size() const override { return data_.size(); }
  std::unique_ptr<BatchIterator> Open(BatchSampler sampler) override {
    return std::make_unique<Prefetcher>(data_, device_, std::move(sampler));
  }

 private:
  const Dataset& data_;
  const c10::Device device_;
};

}  // namespace lockstep::engine
