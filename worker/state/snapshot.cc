#include "worker/state/snapshot.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <absl/log/absl_check.h>
#include <c10/core/StreamGuard.h>

#include "worker/collective/streams.h"
#include "worker/state/tensors.h"

namespace lockstep::engine {
namespace {

// PyTorch keeps pinned memory for reuse, and rounds each request up to a power of two. Blocks of
// this size waste less than one for the whole snapshot would.
constexpr int64_t kPinnedBlockBytes = 128 << 20;

// Returns memory that goes back to the kernel when it is dropped, which malloc's would not. It asks
// for huge pages, because most of a snapshot's time would otherwise go into page faults.
std::shared_ptr<char> MapBlock(size_t bytes) {
  void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  TORCH_CHECK(block != MAP_FAILED, "there is no memory for a snapshot of ", bytes, " bytes");
  madvise(block, bytes, MADV_HUGEPAGE);
  madvise(block, bytes, MADV_DONTFORK);
  return {static_cast<char*>(block), [bytes](char* mapped) { munmap(mapped, bytes); }};
}

// The extra byte gives an empty tensor an address of its own.
int64_t BytesInSnapshot(const at::Tensor& tensor) {
  constexpr int64_t kCacheLine = 64;
  return RoundUp((tensor.numel() * tensor.element_size()) + 1, kCacheLine);
}

}  // namespace

SnapshotCopier::SnapshotCopier(const std::vector<at::Tensor>& tensors) {
  size_t bytes = 1;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_cpu()) {
      bytes += BytesInSnapshot(tensor);
    } else {
      gpu_ = tensor.device();
    }
  }
  mapping_ = MapBlock(bytes);
  next_pageable_ = mapping_.get();
  pageable_end_ = next_pageable_ + bytes;
}

at::Tensor SnapshotCopier::Allocate(const at::Tensor& like) {
  const int64_t bytes = BytesInSnapshot(like);
  if (like.is_cpu()) {
    ABSL_CHECK_LE(bytes, pageable_end_ - next_pageable_)
        << "the constructor was not given this tensor";
    char* place = std::exchange(next_pageable_, next_pageable_ + bytes);
    return at::from_blob(place, like.sizes(), like.scalar_type());
  }
  if (!pinned_rest_.defined() || pinned_rest_.numel() < bytes) {
    pinned_rest_ = pinned_blocks_.emplace_back(at::empty(
        {std::max(bytes, kPinnedBlockBytes)}, at::TensorOptions(at::kByte).pinned_memory(true)));
  }
  const at::Tensor place = pinned_rest_.narrow(0, 0, like.numel() * like.element_size());
  pinned_rest_ = pinned_rest_.slice(0, bytes);
  return place.view(like.scalar_type()).view(like.sizes());
}

std::string_view SnapshotCopier::Copy(const at::Tensor& tensor) {
  return BytesOf(Allocate(tensor).copy_(tensor, /*non_blocking=*/true));
}

std::string_view SnapshotCopier::CopyOnSideStream(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return Copy(tensor);
  if (!side_stream_) {
    side_stream_ = collective::SideStream(*gpu_);
    collective::QueueBehind(collective::RecordEvent(collective::CurrentStream(*gpu_)),
                            *side_stream_);
  }
  // A state_dict may hold temporaries, whose memory must not be reused before they are read.
  tensor.record_stream(*side_stream_);
  const c10::StreamGuard guard(*side_stream_);
  return Copy(tensor);
}

void SnapshotCopier::Finish(Snapshot& snapshot) {
  using Memory = std::pair<std::shared_ptr<char>, std::vector<at::Tensor>>;
  snapshot.owner = std::make_shared<Memory>(std::move(mapping_), std::move(pinned_blocks_));
  if (!gpu_) return;
  snapshot.copied = collective::RecordEvent(collective::CurrentStream(*gpu_));
  if (!side_stream_) return;
  collective::QueueBehind(snapshot.copied, *side_stream_);
  snapshot.copied = collective::RecordEvent(*side_stream_);
}

}  // namespace lockstep::engine
