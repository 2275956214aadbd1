#include "worker/engine/buffers.h"

#include <algorithm>
#include <map>
#include <utility>

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "worker/engine/runtime.h"
#include "worker/engine/tensors.h"

namespace lockstep::engine {
namespace {

// Enough for a view of any type.
constexpr int64_t kAlignment = 16;

int64_t PaddedBytes(const at::Tensor& tensor) {
  return RoundUp(tensor.numel() * tensor.element_size(), kAlignment);
}

std::vector<at::Tensor> NonEmpty(std::vector<at::Tensor> tensors) {
  std::erase_if(tensors, [](const at::Tensor& tensor) { return tensor.numel() == 0; });
  return tensors;
}

// On a GPU a list is copied in a few launches only if all of it has one type.
void CopyAll(const std::vector<at::Tensor>& targets, const std::vector<at::Tensor>& sources) {
  const c10::NoGradGuard no_grad;
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> by_type;
  for (size_t i = 0; i < targets.size(); ++i) {
    auto& [to, from] = by_type[targets[i].scalar_type()];
    to.push_back(targets[i]);
    from.push_back(sources[i]);
  }
  for (const auto& [type, lists] : by_type) at::_foreach_copy_(lists.first, lists.second);
}

}  // namespace

Buffers::Buffers(std::function<std::vector<at::Tensor>()> find) : find_(std::move(find)) {
  const std::vector<at::Tensor> tensors = NonEmpty(find_());
  if (tensors.empty()) return;
  for (const at::Tensor& tensor : tensors) packed_size_ += PaddedBytes(tensor) / 2;
  block_ = at::zeros({2 * packed_size_}, tensors[0].options().dtype(at::kByte));
  int64_t offset = 0;
  for (const at::Tensor& tensor : tensors) {
    remembered_.push_back(at::empty_like(tensor));
    views_.push_back(block_.narrow(0, offset, tensor.numel() * tensor.element_size())
                         .view(tensor.scalar_type())
                         .view(tensor.sizes()));
    offset += PaddedBytes(tensor);
  }
}

std::vector<at::Tensor> Buffers::Current() const {
  std::vector<at::Tensor> tensors = NonEmpty(find_());
  if (!std::ranges::equal(tensors, views_, [](const at::Tensor& tensor, const at::Tensor& view) {
        return tensor.sizes() == view.sizes() && tensor.scalar_type() == view.scalar_type();
      })) {
    Refuse(
        "a buffer of the model has appeared, or has changed its shape or type; register a cache "
        "with persistent=False, which keeps it out of the state");
  }
  return tensors;
}

void Buffers::Remember() { CopyAll(remembered_, Current()); }

void Buffers::Restore() { CopyAll(Current(), remembered_); }

at::Tensor Buffers::Pack() const {
  if (views_.empty()) return {};
  CopyAll(views_, Current());
  return block_.view(at::kShort).to(at::kFloat);
}

void Buffers::Unpack(const at::Tensor& packed) {
  if (views_.empty()) return;
  block_.view(at::kShort).copy_(packed);
  CopyAll(Current(), views_);
}

}  // namespace lockstep::engine
