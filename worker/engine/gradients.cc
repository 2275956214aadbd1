#include "worker/engine/gradients.h"

#include <map>
#include <memory>
#include <utility>

#include <ATen/ops/full_like.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros.h>
#include <absl/cleanup/cleanup.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace lockstep::engine {
namespace {

// DDP's sizes. The first bucket is small so that communication starts early.
constexpr int64_t kFirstBucketBytes = 1 << 20;
constexpr int64_t kBucketBytes = 25 << 20;
// In elements. Keeps every gradient aligned for vector loads.
constexpr int64_t kAlignment = 16;

int64_t RealSize(const at::Tensor& tensor) {
  return tensor.numel() * (tensor.is_complex() ? 2 : 1);
}

class Hook final : public torch::autograd::FunctionPostHook {
 public:
  explicit Hook(std::function<void()> call) : call_(std::move(call)) {}

  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& outputs,
      const torch::autograd::variable_list& /*inputs*/) override {
    call_();
    return outputs;
  }

 private:
  std::function<void()> call_;
};

}  // namespace

Gradients::Gradients(std::vector<at::Tensor> parameters, int64_t tail_size, c10::Device device)
    : parameters_(std::move(parameters)),
      tail_size_(tail_size),
      device_(device),
      places_(parameters_.size()) {
  std::map<at::ScalarType, size_t> filling;
  for (size_t index = parameters_.size(); index-- > 0;) {
    const at::Tensor& parameter = parameters_[index];
    // The backends add only real numbers.
    const at::ScalarType type = c10::toRealValueType(parameter.scalar_type());
    const auto [entry, is_new] = filling.try_emplace(type, layouts_.size());
    if (is_new) layouts_.push_back({.type = type});
    const size_t bucket = entry->second;
    Layout& layout = layouts_[bucket];
    places_[index] = {.bucket = bucket, .offset = layout.size};
    layout.parameters.push_back(index);
    layout.size += (RealSize(parameter) + kAlignment - 1) / kAlignment * kAlignment;
    if (layout.size * static_cast<int64_t>(c10::elementSize(type)) >=
        (bucket == 0 ? kFirstBucketBytes : kBucketBytes)) {
      filling.erase(entry);
    }

    // A parameter holds its accumulator weakly, so the hook lasts only while this does.
    auto accumulator = torch::autograd::impl::grad_accumulator(parameter);
    const uintptr_t key =
        accumulator->add_post_hook(std::make_unique<Hook>([this, index] { OnGradient(index); }));
    unhook_.emplace_back([accumulator, key] { accumulator->del_post_hook(key); });
  }
  if (layouts_.empty() || layouts_.back().type != at::kFloat) {
    layouts_.push_back({.type = at::kFloat});
  }
  Reallocate();
}

Gradients::~Gradients() {
  for (const auto& unhook : unhook_) unhook();
}

void Gradients::Reallocate() {
  Clear();
  buckets_.clear();
  for (const Layout& layout : layouts_) {
    const int64_t size = layout.size + (&layout == &layouts_.back() ? tail_size_ : 0);
    buckets_.push_back(at::zeros({size}, at::TensorOptions(device_).dtype(layout.type)));
  }
  tail_ = buckets_.back().narrow(0, layouts_.back().size, tail_size_);
  for (size_t index = 0; index < parameters_.size(); ++index) {
    const at::Tensor& parameter = parameters_[index];
    Place& place = places_[index];
    const at::Tensor flat = buckets_[place.bucket]
                                .narrow(0, place.offset, RealSize(parameter))
                                .view(parameter.scalar_type());
    // With the parameter's own strides, a channels-last gradient is copied as one block.
    place.view = parameter.is_non_overlapping_and_dense()
                     ? flat.as_strided(parameter.sizes(), parameter.strides())
                     : flat.view(parameter.sizes());
  }
}

void Gradients::Hide() {
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
}

void Gradients::Clear() {
  Hide();
  used_.assign(parameters_.size(), false);
  sealed_ = 0;
  squared_norm_ = at::zeros({}, at::TensorOptions(device_).dtype(at::kFloat));
}

void Gradients::Backward(const at::Tensor& loss, double scale,
                         std::function<void(size_t)> on_complete) {
  if (!loss.requires_grad()) return;
  reached_.assign(parameters_.size(), false);
  for (Layout& layout : layouts_) layout.missing = layout.parameters.size();
  on_complete_ = std::move(on_complete);
  in_backward_ = true;
  // Between passes the sums are out of the program's reach, so that a loss function which calls
  // zero_grad() or backward() changes nothing.
  Publish(used_, 1);
  const absl::Cleanup leave = [this] {
    in_backward_ = false;
    Hide();
  };
  // The scale is applied in float32, as a bfloat16 loss could not hold it exactly.
  const at::Tensor wide = loss.scalar_type() == at::kDouble ? loss : loss.to(at::kFloat);
  wide.backward(at::full_like(wide, scale));
}

// Autograd calls this from one thread at a time, since all parameters are on one device.
void Gradients::OnGradient(size_t index) {
  if (!in_backward_) return;  // The user's own backward pass, in a step's body.
  Place& place = places_[index];
  at::Tensor& gradient = parameters_[index].mutable_grad();
  if (!gradient.defined()) return;
  TORCH_CHECK(place.bucket >= sealed_,
              "a parameter got a second gradient after its all-reduce had begun, as happens when "
              "backward passes are nested; use checkpoint(..., use_reentrant=False)");
  if (!gradient.is_same(place.view)) {
    place.view.copy_(gradient.is_sparse() ? gradient.to_dense() : gradient);
    gradient = place.view;
  }
  used_[index] = true;
  place.repeats = place.repeats || reached_[index];
  reached_[index] = true;
  if (!on_complete_ || place.repeats) return;
  --layouts_[place.bucket].missing;
  while (sealed_ + 1 < layouts_.size() && layouts_[sealed_].missing == 0) {
    SealNext();
    on_complete_(sealed_ - 1);
  }
}

void Gradients::SealNext() {
  const Layout& layout = layouts_[sealed_];
  for (const size_t index : layout.parameters) {
    if (!used_[index]) places_[index].view.zero_();
  }
  const at::Tensor values = WithoutTail(sealed_++);
  if (layout.type == at::kFloat) {
    squared_norm_.add_(values.dot(values));
  } else {
    const at::Tensor wide = values.element_size() < 4 ? values.to(at::kFloat) : values;
    squared_norm_.add_(at::linalg_vector_norm(wide).square());
  }
}

size_t Gradients::SealRest() {
  const size_t first = sealed_;
  while (sealed_ < layouts_.size()) SealNext();
  return first;
}

void Gradients::Publish(const std::vector<bool>& used_anywhere, double scale) {
  if (scale != 1) {
    for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) WithoutTail(bucket).mul_(scale);
  }
  for (size_t index = 0; index < parameters_.size(); ++index) {
    parameters_[index].mutable_grad() = used_anywhere[index] ? places_[index].view : at::Tensor();
  }
}

}  // namespace lockstep::engine
