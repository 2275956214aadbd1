#include "worker/step/gradients.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_neg.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/dot.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <absl/cleanup/cleanup.h>
#include <c10/core/GradMode.h>
#include <c10/util/strides.h>

#include "common/job/job_spec.h"
#include "worker/collective/streams.h"
#include "worker/step/host_norm.h"
#include "worker/step/sparse_gradients.h"

namespace lockstep::engine {
namespace {

// DDP's sizes. The first bucket is small so that communication starts early.
constexpr int64_t kFirstBucketBytes = 1 << 20;
constexpr int64_t kBucketBytes = 25 << 20;
// In elements. Keeps every gradient aligned for vector loads.
constexpr int64_t kAlignedElements = 16;
// The tail has a number for each trainer.
constexpr int64_t kTailHeadroom = kMaxTrainers;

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
  const bool fits = gradient.storage().use_count() == 1 && !gradient.is_conj() &&
                    !gradient.is_neg() &&
                    gradient.strides() == at::IntArrayRef(StridesFor(parameter));
  return fits ? gradient : NewGradient(parameter).copy_(gradient);
}

bool IsOne(const Scale& scale) {
  const double* number = std::get_if<double>(&scale);
  return number != nullptr && *number == 1;
}

// The gradient from which a backward pass of `loss` starts.
at::Tensor Seed(const at::Tensor& loss, const Scale& scale) {
  if (const double* number = std::get_if<double>(&scale)) return at::full_like(loss, *number);
  return std::get<at::Tensor>(scale).to(loss.scalar_type()).view(loss.sizes());
}

}  // namespace

Gradients::Gradients(std::vector<at::Tensor> parameters, c10::Device device, Storage storage)
    : parameters_(std::move(parameters)),
      device_(device),
      places_(parameters_.size()),
      hooks_(parameters_, [this](size_t index) { OnGradient(index); }) {
  for (const at::Tensor& parameter : parameters_) {
    shapes_.emplace_back(Form(parameter), c10::DimVector(parameter.strides()));
  }
  Fit(std::move(storage));
}

bool Gradients::IsFor(const std::vector<at::Tensor>& parameters) const {
  const auto has_shape = [](const at::Tensor& parameter, const auto& shape) {
    return Form(parameter) == shape.first && parameter.strides() == at::IntArrayRef(shape.second);
  };
  return std::ranges::equal(parameters, parameters_, &at::Tensor::is_same) &&
         std::ranges::equal(parameters, shapes_, has_shape) && hooks_.StillWatches(parameters);
}

void Gradients::Fit(Storage storage) {
  if (storage.order.empty()) {
    storage.order.resize(parameters_.size());
    std::iota(storage.order.rbegin(), storage.order.rend(), 0);
  }
  const bool stays = storage.flat && storage_.flat && storage.order == storage_.order &&
                     buckets_.back().size + storage.tail_size <= last_bucket_.numel();
  storage_ = std::move(storage);
  if (stays) {
    CutTail();
  } else {
    Reallocate();
  }
}

void Gradients::FillBuckets() {
  buckets_.clear();
  const auto close = [&](Bucket& bucket) {
    for (const size_t index : bucket.parameters) places_[index].bucket = buckets_.size();
    buckets_.push_back(std::move(bucket));
  };
  std::map<at::ScalarType, size_t> last_of_type;
  // The backends add only real numbers.
  const auto type_of = [&](size_t index) {
    return c10::toRealValueType(parameters_[index].scalar_type());
  };
  for (const size_t index : storage_.order) last_of_type[type_of(index)] = index;

  std::map<at::ScalarType, Bucket> open;
  for (const size_t index : storage_.order) {
    const at::ScalarType type = type_of(index);
    Bucket& bucket = open.try_emplace(type, Bucket{.type = type}).first->second;
    places_[index].offset = bucket.size;
    bucket.parameters.push_back(index);
    bucket.size += RoundUp(RealSize(parameters_[index]), kAlignedElements);
    const auto bytes = bucket.size * static_cast<int64_t>(c10::elementSize(type));
    if (bytes >= (buckets_.empty() ? kFirstBucketBytes : kBucketBytes) ||
        index == last_of_type[type]) {
      close(bucket);
      open.erase(type);
    }
  }
  if (buckets_.empty() || buckets_.back().type != at::kFloat) {
    buckets_.push_back({.type = at::kFloat});
  }
}

void Gradients::Reallocate() {
  // The old memory goes first, so that there is never twice as much.
  for (Place& place : places_) {
    place.gradient.reset();
    place.home.reset();
  }
  last_bucket_.reset();
  tail_.reset();
  FillBuckets();
  Clear();
  if (!storage_.flat) return;
  norms_ = at::zeros({std::ssize(buckets_)}, at::TensorOptions(device_).dtype(at::kFloat));
  for (int64_t number = 0; Bucket& bucket : buckets_) {
    const bool last = &bucket == &buckets_.back();
    const at::Tensor whole =
        at::zeros({bucket.size + (last ? storage_.tail_size + kTailHeadroom : 0)},
                  at::TensorOptions(device_).dtype(bucket.type));
    if (last) last_bucket_ = whole;
    bucket.pieces = bucket.values = {whole.narrow(0, 0, bucket.size)};
    bucket.norm = norms_[number++];
    for (const size_t index : bucket.parameters) {
      const at::Tensor& parameter = parameters_[index];
      Place& place = places_[index];
      place.home = whole.narrow(0, place.offset, RealSize(parameter))
                       .view(parameter.scalar_type())
                       .as_strided(parameter.sizes(), StridesFor(parameter));
      place.gradient = place.home.detach();
    }
  }
  CutTail();
}

void Gradients::Wipe() {
  for (const Bucket& bucket : buckets_) bucket.values[0].zero_();
}

void Gradients::CutTail() {
  Bucket& last = buckets_.back();
  last.pieces = {last_bucket_.narrow(0, 0, last.size + storage_.tail_size)};
  tail_ = last_bucket_.narrow(0, last.size, storage_.tail_size);
}

void Gradients::Hide() {
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
}

void Gradients::Clear() {
  Hide();
  used_.assign(parameters_.size(), false);
  sparse_dims_.assign(parameters_.size(), 0);
  sealed_ = 0;
  if (storage_.flat) {
    for (Place& place : places_) {
      if (place.home.defined() && !place.gradient.is_alias_of(place.home)) {
        place.gradient = place.home.detach();
      }
    }
    return;
  }
  for (Place& place : places_) place.gradient.reset();
  for (Bucket& bucket : buckets_) {
    bucket.pieces.clear();
    bucket.values.clear();
  }
  tail_.reset();
}

void Gradients::Backward(const at::Tensor& loss, const Scale& scale,
                         std::function<void(size_t)> on_complete) {
  for (size_t index = 0; index < parameters_.size(); ++index) {
    if (parameters_[index].grad().defined()) Collect(index, scale);
  }
  if (!loss.requires_grad()) return;
  reached_.assign(parameters_.size(), false);
  arrivals_.clear();
  for (Bucket& bucket : buckets_) {
    bucket.missing = bucket.parameters.size();
    bucket.outside.clear();
    bucket.streams = {collective::CurrentStream(device_)};
  }
  on_complete_ = std::move(on_complete);
  const GradientHooks::Survey survey = hooks_.Look(loss);
  if (on_complete_) {
    for (const size_t index : survey.unreached) --buckets_[places_[index].bucket].missing;
  }
  // Scaling the loss and letting autograd add up is quicker, but the user's code would notice.
  late_scale_.reset();
  if (survey.runs_users_code && (!IsOne(scale) || std::ranges::count(used_, true) > 0)) {
    late_scale_ = scale;
  }
  for (size_t index = 0; index < parameters_.size(); ++index) {
    Place& place = places_[index];
    place.in_grad = used_[index] && sparse_dims_[index] == 0 && !late_scale_;
    if (place.in_grad) parameters_[index].mutable_grad() = place.gradient;
  }
  in_backward_ = true;
  const absl::Cleanup leave = [this] {
    in_backward_ = false;
    Hide();
  };
  const at::Tensor wide = Widened(loss);
  wide.backward(Seed(wide, late_scale_ ? 1.0 : scale));
  if (storage_.flat) {
    for (Bucket& bucket : buckets_) Gather(bucket);
    return;
  }
  for (const size_t index : arrivals_) {
    Place& place = places_[index];
    if (place.in_grad) place.gradient = AsOwnBlock(parameters_[index].grad(), parameters_[index]);
  }
}

// Moves what is in a parameter's .grad into its sum.
void Gradients::Collect(size_t index, const Scale& scale) {
  const c10::NoGradGuard no_grad;
  at::Tensor term = std::exchange(parameters_[index].mutable_grad(), {});
  const int64_t sparse_dim = term.is_sparse() ? term.sparse_dim() : 0;
  if (term.is_sparse()) term = MarkAbsentRows(term);
  if (!IsOne(scale)) term = std::visit([&](const auto& factor) { return term.mul(factor); }, scale);
  at::Tensor& sum = places_[index].gradient;
  if (used_[index]) {
    sum.add_(term);
  } else if (storage_.flat) {
    sum.copy_(term);
  } else {
    sum = AsOwnBlock(term.detach(), parameters_[index]);
  }
  sparse_dims_[index] = used_[index] ? std::min(sparse_dims_[index], sparse_dim) : sparse_dim;
  used_[index] = true;
}

// Autograd calls this from one thread at a time, since all parameters are on one device.
void Gradients::OnGradient(size_t index) {
  if (!in_backward_) return;  // It is the program's own backward pass.
  Place& place = places_[index];
  const at::Tensor& gradient = parameters_[index].grad();
  if (!gradient.defined()) return;
  TORCH_CHECK(place.bucket >= sealed_,
              "a parameter got a second gradient after its all-reduce had begun, as happens when "
              "backward passes are nested; use checkpoint(..., use_reentrant=False)");
  if (!place.in_grad && (late_scale_ || used_[index] || gradient.is_sparse())) {
    Collect(index, late_scale_.value_or(1.0));
  } else {
    used_[index] = place.in_grad = true;
  }
  if (reached_[index]) {
    place.repeats = true;
    std::erase(arrivals_, index);
  }
  reached_[index] = true;
  arrivals_.push_back(index);
  if (!storage_.flat) return;

  Bucket& bucket = buckets_[place.bucket];
  if (place.in_grad && !gradient.is_same(place.gradient) &&
      (!place.repeats || !std::ranges::count(bucket.outside, index))) {
    bucket.outside.push_back(index);
  }
  if (const c10::Stream stream = collective::CurrentStream(device_);
      !std::ranges::count(bucket.streams, stream)) {
    bucket.streams.push_back(stream);
  }
  if (place.repeats) return;
  // Gathering at once frees the gradients that autograd has made.
  if (--bucket.missing == 0) Gather(bucket);
  while (on_complete_ && sealed_ + 1 < buckets_.size() && buckets_[sealed_].missing == 0) {
    SealNext();
    on_complete_(sealed_ - 1);
  }
}

// Afterwards the current stream has waited for all that the pass has given the bucket so far.
void Gradients::Gather(Bucket& bucket) {
  const c10::Stream current = collective::CurrentStream(device_);
  bool from_other_streams = false;
  for (const c10::Stream stream : bucket.streams) {
    if (stream == current) continue;
    collective::QueueBehind(collective::RecordEvent(stream), current);
    from_other_streams = true;
  }
  if (bucket.outside.empty()) return;
  bucket.streams = {current};

  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> sources;
  for (const size_t index : std::exchange(bucket.outside, {})) {
    targets.push_back(places_[index].gradient);
    const at::Tensor made = std::exchange(parameters_[index].mutable_grad(), targets.back());
    // Otherwise its own stream could reuse its memory while the copy still reads it.
    if (from_other_streams) made.record_stream(current);
    sources.push_back(made);
  }
  at::_foreach_copy_(targets, sources);
}

void Gradients::SealNext() {
  Bucket& bucket = buckets_[sealed_++];
  if (storage_.flat && in_backward_) Gather(bucket);
  std::vector<at::Tensor> unused;
  for (const size_t index : bucket.parameters) {
    at::Tensor& gradient = places_[index].gradient;
    if (!gradient.defined()) gradient = NewGradient(parameters_[index]);
    if (!used_[index]) unused.push_back(gradient);
    if (storage_.flat) continue;
    bucket.values.push_back(gradient.is_complex() ? at::view_as_real(gradient) : gradient);
  }
  if (!unused.empty()) {
    at::_foreach_zero_(unused);
    at::_foreach_neg_(unused);
  }

  if (!storage_.flat) {
    bucket.pieces = bucket.values;
    if (sealed_ == buckets_.size()) {
      tail_ = bucket.pieces.emplace_back(at::empty({storage_.tail_size}, at::kFloat));
    }
  } else if (const at::Tensor& values = bucket.values[0];
             bucket.type == at::kFloat && bucket.size <= INT32_MAX) {
    at::dot_out(bucket.norm, values, values);
  } else {
    const at::ScalarType wide = bucket.type == at::kDouble ? at::kDouble : at::kFloat;
    bucket.norm.copy_(at::linalg_vector_norm(values, 2, std::nullopt, false, wide).square());
  }
}

size_t Gradients::SealRest() {
  const size_t first = sealed_;
  while (sealed_ < buckets_.size()) SealNext();
  return first;
}

at::Tensor Gradients::SquaredNorm() const {
  if (storage_.flat) return norms_.sum();
  double sum = 0;
  for (const Bucket& bucket : buckets_) {
    for (const at::Tensor& values : bucket.values) sum += SquaredNormOnHost(values);
  }
  return at::scalar_tensor(sum, at::kDouble).to(at::kFloat);
}

void Gradients::Publish(const std::vector<bool>& used_anywhere, double scale,
                        const std::vector<int64_t>& sparse_dims) {
  for (const Bucket& bucket : buckets_) {
    if (scale != 1 && !bucket.values.empty()) at::_foreach_mul_(bucket.values, scale);
  }
  for (size_t index = 0; index < parameters_.size(); ++index) {
    at::Tensor& gradient = parameters_[index].mutable_grad();
    gradient = used_anywhere[index] ? places_[index].gradient : at::Tensor();
    if (!sparse_dims.empty() && sparse_dims[index] > 0)
      gradient = DropAbsentRows(gradient, sparse_dims[index]);
  }
}

}  // namespace lockstep::engine
