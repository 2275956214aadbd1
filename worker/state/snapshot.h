#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include "checkpoint/store.h"

namespace lockstep::engine {

struct Snapshot : checkpoint::Snapshot {
  // If it is not null, the bytes are there only once this event has passed.
  std::shared_ptr<c10::Event> copied;
};

// Copies tensors into the memory of one snapshot. A GPU's go to pinned memory, and the host waits
// for none of them.
class SnapshotCopier {
 public:
  // `tensors` are all that will be copied.
  explicit SnapshotCopier(const std::vector<at::Tensor>& tensors);

  // The copy comes before all later work on the current stream.
  std::string_view Copy(const at::Tensor& tensor);
  // This one runs beside that work, which must not change `tensor` before `Snapshot::copied`.
  std::string_view CopyOnSideStream(const at::Tensor& tensor);

  // Hands over the memory and the event.
  void Finish(Snapshot& snapshot);

 private:
  at::Tensor Allocate(const at::Tensor& like);

  std::optional<c10::Device> gpu_;
  std::optional<c10::Stream> side_stream_;
  char* next_pageable_ = nullptr;
  std::shared_ptr<char> mapping_;
  // The rest of the newest pinned block, and all of them.
  at::Tensor pinned_rest_;
  std::vector<at::Tensor> pinned_blocks_;
};

}  // namespace lockstep::engine
