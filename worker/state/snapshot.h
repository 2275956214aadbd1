#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include "checkpoint/store.h"

// A snapshot is a copy of the state in host memory, from which a checkpoint is written while
// training goes on.
namespace lockstep::engine {

struct Snapshot : checkpoint::Snapshot {
  // If this is not null, the bytes are valid only once the event has passed.
  std::shared_ptr<c10::Event> copied;
};

// Copies tensors into the memory of one snapshot. A GPU's tensors go to pinned memory, and the host
// waits for none of them. The copier owns the memory until Finish(). Not thread-safe.
class SnapshotCopier {
 public:
  // `tensors` must include every tensor that will be copied.
  explicit SnapshotCopier(const std::vector<at::Tensor>& tensors);

  // Returns where the bytes will be. The copy comes before all later work on the current stream.
  std::string_view Copy(const at::Tensor& tensor);
  // Like Copy(), but runs beside that later work, which must not change `tensor` before
  // Snapshot::copied has passed.
  std::string_view CopyOnSideStream(const at::Tensor& tensor);

  // Hands the memory and the event over to `snapshot`.
  void Finish(Snapshot& snapshot);

 private:
  at::Tensor Allocate(const at::Tensor& like);

  std::optional<c10::Device> gpu_;
  std::optional<c10::Stream> side_stream_;
  char* next_pageable_ = nullptr;
  char* pageable_end_ = nullptr;
  std::shared_ptr<char> mapping_;
  // The unused rest of the newest pinned block, and all pinned blocks.
  at::Tensor pinned_rest_;
  std::vector<at::Tensor> pinned_blocks_;
};

}  // namespace lockstep::engine
