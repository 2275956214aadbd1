#include "worker/engine/gradients.h"

#include <map>
#include <memory>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <absl/cleanup/cleanup.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace lockstep::engine {
namespace {

// DDP's sizes. The first bucket is small so that communication starts early.
constexpr int64_t kFirstBucketBytes = 1 << 20;
constexpr int64_t kBucketBytes = 25 << 20;
// In elements. Keeps every gradient aligned for vector loads.
constexpr int64_t kAlignedElements = 16;

int64_t RealSize(const at::Tensor& tensor) {
  return tensor.numel() * (tensor.is_complex() ? 2 : 1);
}

// With the parameter's own strides, a channels-last gradient is one block in the same order.
std::vector<int64_t> StridesFor(const at::Tensor& parameter) {
  return parameter.is_non_overlapping_and_dense()
             ? parameter.strides().vec()
             : at::IntArrayRef(c10::contiguous_strides(parameter.sizes())).vec();
}

at::Tensor NewGradient(const at::Tensor& parameter) {
  return at::empty_strided(parameter.sizes(), StridesFor(parameter), parameter.options());
}

// `gradient`, or a copy if it cannot be a piece. Autograd may give two parameters views of the same
// memory.
at::Tensor AsOwnBlock(const at::Tensor& gradient, const at::Tensor& parameter) {
  if (gradient.is_sparse()) return NewGradient(parameter).copy_(gradient.to_dense());
  const bool fits = gradient.storage().use_count() == 1 && !gradient.is_conj() &&
                    !gradient.is_neg() &&
                    gradient.strides() == at::IntArrayRef(StridesFor(parameter));
  return fits ? gradient : NewGradient(parameter).copy_(gradient);
}

at::Tensor AsPiece(const at::Tensor& block) {
  return (block.is_complex() ? at::view_as_real(block) : block).as_strided({RealSize(block)}, {1});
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

Gradients::Gradients(std::vector<at::Tensor> parameters, c10::Device device, Storage storage)
    : parameters_(std::move(parameters)), device_(device), places_(parameters_.size()) {
  std::map<at::ScalarType, size_t> filling;
  for (size_t index = parameters_.size(); index-- > 0;) {
    const at::Tensor& parameter = parameters_[index];
    // The backends add only real numbers.
    const at::ScalarType type = c10::toRealValueType(parameter.scalar_type());
    const auto [entry, is_new] = filling.try_emplace(type, buckets_.size());
    if (is_new) buckets_.push_back({.type = type});
    Bucket& bucket = buckets_[entry->second];
    places_[index] = {.bucket = entry->second, .offset = bucket.size};
    bucket.parameters.push_back(index);
    bucket.size +=
        (RealSize(parameter) + kAlignedElements - 1) / kAlignedElements * kAlignedElements;
    if (bucket.size * static_cast<int64_t>(c10::elementSize(type)) >=
        (entry->second == 0 ? kFirstBucketBytes : kBucketBytes)) {
      filling.erase(entry);
    }

    // A parameter holds its accumulator weakly, so the hook lasts only while this does.
    auto accumulator = torch::autograd::impl::grad_accumulator(parameter);
    const uintptr_t key =
        accumulator->add_post_hook(std::make_unique<Hook>([this, index] { OnGradient(index); }));
    unhook_.emplace_back([accumulator, key] { accumulator->del_post_hook(key); });
  }
  if (buckets_.empty() || buckets_.back().type != at::kFloat) {
    buckets_.push_back({.type = at::kFloat});
  }
  Reallocate(storage);
}

Gradients::~Gradients() {
  for (const auto& unhook : unhook_) unhook();
}

void Gradients::Reallocate(Storage storage) {
  storage_ = {};
  Clear();
  storage_ = storage;
  if (!storage.flat) return;
  for (Bucket& bucket : buckets_) {
    const int64_t size = bucket.size + (&bucket == &buckets_.back() ? storage.tail_size : 0);
    const at::Tensor whole = at::zeros({size}, at::TensorOptions(device_).dtype(bucket.type));
    bucket.pieces = {whole};
    bucket.values = {whole.narrow(0, 0, bucket.size)};
    for (const size_t index : bucket.parameters) {
      const at::Tensor& parameter = parameters_[index];
      places_[index].gradient = whole.narrow(0, places_[index].offset, RealSize(parameter))
                                    .view(parameter.scalar_type())
                                    .as_strided(parameter.sizes(), StridesFor(parameter));
    }
  }
  tail_ = buckets_.back().pieces[0].narrow(0, buckets_.back().size, storage.tail_size);
}

void Gradients::Hide() {
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
}

void Gradients::Clear() {
  Hide();
  used_.assign(parameters_.size(), false);
  sealed_ = 0;
  squared_norm_ = at::zeros({}, at::TensorOptions(device_).dtype(at::kFloat));
  if (storage_.flat) return;
  for (Place& place : places_) place.gradient.reset();
  for (Bucket& bucket : buckets_) {
    bucket.pieces.clear();
    bucket.values.clear();
  }
  tail_.reset();
}

void Gradients::Backward(const at::Tensor& loss, double scale,
                         std::function<void(size_t)> on_complete) {
  if (!loss.requires_grad()) return;
  reached_.assign(parameters_.size(), false);
  for (Bucket& bucket : buckets_) bucket.missing = bucket.parameters.size();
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
  for (size_t index = 0; !storage_.flat && index < parameters_.size(); ++index) {
    if (reached_[index])
      places_[index].gradient = AsOwnBlock(parameters_[index].grad(), parameters_[index]);
  }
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
  if (storage_.flat && !gradient.is_same(place.gradient)) {
    place.gradient.copy_(gradient.is_sparse() ? gradient.to_dense() : gradient);
    gradient = place.gradient;
  }
  used_[index] = true;
  place.repeats = place.repeats || reached_[index];
  reached_[index] = true;
  if (!on_complete_ || place.repeats) return;
  --buckets_[place.bucket].missing;
  while (sealed_ + 1 < buckets_.size() && buckets_[sealed_].missing == 0) {
    SealNext();
    on_complete_(sealed_ - 1);
  }
}

void Gradients::SealNext() {
  Bucket& bucket = buckets_[sealed_++];
  for (const size_t index : bucket.parameters) {
    at::Tensor& gradient = places_[index].gradient;
    if (!gradient.defined()) gradient = NewGradient(parameters_[index]);
    if (!used_[index]) gradient.zero_();
    if (!storage_.flat) bucket.values.push_back(AsPiece(gradient));
  }
  if (!storage_.flat) {
    bucket.pieces = bucket.values;
    if (sealed_ == buckets_.size()) {
      tail_ = bucket.pieces.emplace_back(at::empty({storage_.tail_size}, squared_norm_.options()));
    }
  }
  for (const at::Tensor& values : bucket.values) {
    if (bucket.type == at::kFloat) {
      squared_norm_.add_(values.dot(values));
    } else {
      const at::Tensor wide = values.element_size() < 4 ? values.to(at::kFloat) : values;
      squared_norm_.add_(at::linalg_vector_norm(wide).square());
    }
  }
}

size_t Gradients::SealRest() {
  const size_t first = sealed_;
  while (sealed_ < buckets_.size()) SealNext();
  return first;
}

void Gradients::Publish(const std::vector<bool>& used_anywhere, double scale) {
  if (scale != 1) {
    for (const Bucket& bucket : buckets_) {
      for (const at::Tensor& values : bucket.values) values.mul_(scale);
    }
  }
  for (size_t index = 0; index < parameters_.size(); ++index) {
    parameters_[index].mutable_grad() =
        used_anywhere[index] ? places_[index].gradient : at::Tensor();
  }
}

}  // namespace lockstep::engine
