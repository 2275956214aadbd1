#include "worker/engine/buffers.h"

#include <utility>

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

namespace lockstep::engine {
namespace {

// Enough for a view of any type.
constexpr int64_t kAlignment = 16;

int64_t PaddedBytes(const at::Tensor& tensor) {
  return ((tensor.numel() * tensor.element_size()) + kAlignment - 1) / kAlignment * kAlignment;
}

void CopyAll(const std::vector<at::Tensor>& targets, const std::vector<at::Tensor>& sources) {
  const c10::NoGradGuard no_grad;
  if (!targets.empty()) at::_foreach_copy_(targets, sources);
}

}  // namespace

Buffers::Buffers(std::vector<at::Tensor> tensors) : tensors_(std::move(tensors)) {
  std::erase_if(tensors_, [](const at::Tensor& tensor) { return tensor.numel() == 0; });
  if (tensors_.empty()) return;
  for (const at::Tensor& tensor : tensors_) packed_size_ += PaddedBytes(tensor) / 2;
  block_ = at::zeros({2 * packed_size_}, tensors_[0].options().dtype(at::kByte));
  int64_t offset = 0;
  for (const at::Tensor& tensor : tensors_) {
    remembered_.push_back(at::empty_like(tensor));
    views_.push_back(block_.narrow(0, offset, tensor.numel() * tensor.element_size())
                         .view(tensor.scalar_type())
                         .view(tensor.sizes()));
    offset += PaddedBytes(tensor);
  }
}

void Buffers::Remember() { CopyAll(remembered_, tensors_); }

void Buffers::Restore() { CopyAll(tensors_, remembered_); }

at::Tensor Buffers::Pack() const {
  if (tensors_.empty()) return {};
  CopyAll(views_, tensors_);
  return block_.view(at::kShort).to(at::kFloat);
}

void Buffers::Unpack(const at::Tensor& packed) {
  if (tensors_.empty()) return;
  block_.view(at::kShort).copy_(packed);
  CopyAll(tensors_, views_);
}

}  // namespace lockstep::engine
