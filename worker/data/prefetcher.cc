#include "worker/data/prefetcher.h"

#include <optional>
#include <utility>

#include <c10/core/StreamGuard.h>

#include "worker/collective/streams.h"

namespace lockstep::engine {
namespace {

// The thread loads at most this many batches ahead.
constexpr size_t kDepth = 2;

}  // namespace

Prefetcher::Prefetcher(const Dataset& data, c10::Device device, BatchSampler sampler)
    : data_(data),
      device_(device),
      thread_([this, sampler = std::move(sampler)] { Run(sampler); }) {}

Prefetcher::~Prefetcher() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  thread_.join();
}

void Prefetcher::Run(const BatchSampler& sampler) {
  const auto may_go_on = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || ready_.size() < kDepth;
  };
  std::optional<c10::StreamGuard> side_stream;
  while (true) {
    Item item;
    try {
      const std::optional<BatchIndices> selection = sampler();
      if (!selection) return;
      if (!device_.is_cpu() && !side_stream) {
        // All prefetchers of the process share one stream, because the allocator keeps a separate
        // pool of memory for each stream. A process trains on one device only.
        static const c10::Stream stream = collective::SideStream(device_);
        side_stream.emplace(stream);
      }
      item = Load(*selection);
    } catch (...) {
      item.error = std::current_exception();
    }
    const absl::MutexLock lock(mutex_);
    ready_.push_back(std::move(item));
    mutex_.Await(absl::Condition(&may_go_on));
    if (stopping_) return;
  }
}

Prefetcher::Item Prefetcher::Load(const BatchIndices& selection) const {
  Item item{.batch = data_.get(selection.indices, selection.seeds),
            .samples = std::ssize(selection.indices)};
  if (device_.is_cpu()) return item;
  for (at::Tensor& tensor : item.batch) {
    if (tensor.is_cpu()) tensor = tensor.pin_memory().to(device_, /*non_blocking=*/true);
  }
  item.copied = collective::RecordEvent(collective::CurrentStream(device_));
  return item;
}

LoadedBatch Prefetcher::Next() {
  Item item;
  {
    const auto has_item = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !ready_.empty(); };
    const absl::MutexLock lock(mutex_, absl::Condition(&has_item));
    item = std::move(ready_.front());
    ready_.pop_front();
  }
  if (item.error) std::rethrow_exception(item.error);
  if (item.copied != nullptr) {
    const c10::Stream stream = collective::CurrentStream(device_);
    item.copied->block(stream);
    // Otherwise the side stream could reuse a tensor's memory while the caller's stream still reads
    // it.
    for (const at::Tensor& tensor : item.batch) tensor.record_stream(stream);
  }
  return {std::move(item.batch), item.samples};
}

}  // namespace lockstep::engine
