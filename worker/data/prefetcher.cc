#include "worker/data/prefetcher.h"

#include <optional>
#include <utility>

#include <c10/core/StreamGuard.h>

#include "worker/collective/streams.h"

namespace lockstep::engine {
namespace {

constexpr size_t kDepth = 2;

}  // namespace

Prefetcher::Prefetcher(const Dataset& data, c10::Device device, Plan plan)
    : data_(data), device_(device), thread_([this, plan = std::move(plan)] { Run(plan); }) {}

Prefetcher::~Prefetcher() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  thread_.join();
}

void Prefetcher::Run(const Plan& plan) {
  const auto may_go_on = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || ready_.size() < kDepth;
  };
  // One stream for all batches: the allocator keeps a separate pool of memory for each.
  std::optional<c10::StreamGuard> side_stream;
  while (true) {
    Item item;
    try {
      const std::optional<Picks> picks = plan();
      if (!picks) return;
      if (!device_.is_cpu() && !side_stream) {
        static const c10::Stream stream = collective::SideStream(device_);
        side_stream.emplace(stream);
      }
      item = Load(*picks);
    } catch (...) {
      item.error = std::current_exception();
    }
    const absl::MutexLock lock(mutex_);
    ready_.push_back(std::move(item));
    mutex_.Await(absl::Condition(&may_go_on));
    if (stopping_) return;
  }
}

Prefetcher::Item Prefetcher::Load(const Picks& picks) const {
  Item item{.batch = data_.get(picks.indices, picks.seeds), .samples = std::ssize(picks.indices)};
  if (device_.is_cpu()) return item;
  for (at::Tensor& tensor : item.batch) {
    if (tensor.is_cpu()) tensor = tensor.pin_memory().to(device_, /*non_blocking=*/true);
  }
  item.copied = collective::RecordEvent(collective::CurrentStream(device_));
  return item;
}

Loaded Prefetcher::Next() {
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
    // Else the side stream could reuse a tensor's memory while this one still reads it.
    for (const at::Tensor& tensor : item.batch) tensor.record_stream(stream);
  }
  return {std::move(item.batch), item.samples};
}

}  // namespace lockstep::engine
