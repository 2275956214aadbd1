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
#include <absl/log/absl_check.h>
#include <absl/log/absl_log.h>
#include <c10/core/GradMode.h>
#include <c10/util/strides.h>

#include "common/job/job_spec.h"
#include "worker/collective/streams.h"
#include "worker/step/host_norm.h"
#include "worker/step/sparse_gradients.h"

namespace lockstep::engine {
namespace {

// These are DDP's sizes. The first bucket is small so that communication starts early.
constexpr int64_t kFirstBucketBytes = 1 << 20;
constexpr int64_t kBucketBytes = 25 << 20;
// Each gradient starts at a multiple of this many elements, which aligns it for vector loads.
constexpr int64_t kAlignedElements = 16;
// The tail has a number for each trainer, so this much spare room lets it grow in place.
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

// Returns `gradient`, or a copy if it cannot serve as a piece: autograd may use other strides, or
// give two parameters views of the same memory.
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

// Returns the gradient from which a backward pass of `loss` starts.
at::Tensor InitialGradient(const at::Tensor& loss, const Scale& scale) {
  if (const double* number = std::get_if<double>(&scale)) return at::full_like(loss, *number);
  return std::get<at::Tensor>(scale).to(loss.scalar_type()).view(loss.sizes());
}

}  // namespace

Gradients::Gradients(std::vector<at::Tensor> parameters, c10::Device device, Storage storage)
    : parameters_(std::move(parameters)),
      device_(device),
      placements_(parameters_.size()),
      hooks_(parameters_, [this](size_t index) { OnGradient(index); }) {
  for (const at::Tensor& parameter : parameters_) {
    shapes_.emplace_back(TensorSpec(parameter), c10::DimVector(parameter.strides()));
  }
  Reconfigure(std::move(storage));
}

bool Gradients::Matches(const std::vector<at::Tensor>& parameters) const {
  const auto has_shape = [](const at::Tensor& parameter, const auto& shape) {
    return TensorSpec(parameter) == shape.first &&
           parameter.strides() == at::IntArrayRef(shape.second);
  };
  return std::ranges::equal(parameters, parameters_, &at::Tensor::is_same) &&
         std::ranges::equal(parameters, shapes_, has_shape) && hooks_.StillWatches(parameters);
}

void Gradients::Reconfigure(Storage storage) {
  if (storage.order.empty()) {
    storage.order.resize(parameters_.size());
    std::iota(storage.order.rbegin(), storage.order.rend(), 0);
  }
  ABSL_CHECK_EQ(storage.order.size(), parameters_.size());
  const bool stays = storage.flat && storage_.flat && storage.order == storage_.order &&
                     buckets_.back().size + storage.tail_size <= last_bucket_.numel();
  storage_ = std::move(storage);
  if (stays) {
    ResizeTail();
  } else {
    Reallocate();
  }
}

void Gradients::AssignBuckets() {
  buckets_.clear();
  const auto close = [&](Bucket& bucket) {
    for (const size_t index : bucket.parameters) placements_[index].bucket = buckets_.size();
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
    placements_[index].offset = bucket.size;
    bucket.parameters.push_back(index);
    bucket.size += RoundUp(RealSize(parameters_[index]), kAlignedElements);
    const auto bytes = bucket.size * static_cast<int64_t>(c10::elementSize(type));
    if (bytes >= (buckets_.empty() ? kFirstBucketBytes : kBucketBytes) ||
        index == last_of_type[type]) {
      close(bucket);
      open.erase(type);
    }
  }
  ABSL_CHECK(open.empty()) << "a parameter is in no bucket";
  if (buckets_.empty() || buckets_.back().type != at::kFloat) {
    buckets_.push_back({.type = at::kFloat});
  }
}

void Gradients::Reallocate() {
  // The old memory is freed first, so that the gradients never take twice their size.
  for (Placement& placement : placements_) {
    placement.gradient.reset();
    placement.bucket_view.reset();
  }
  last_bucket_.reset();
  tail_.reset();
  AssignBuckets();
  Clear();
  ABSL_VLOG(1) << "grouped " << parameters_.size() << " gradients into " << buckets_.size()
               << (storage_.flat ? " flat buckets" : " buckets of separate tensors");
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
      Placement& placement = placements_[index];
      ABSL_CHECK_LE(placement.offset + RealSize(parameter), bucket.size);
      placement.bucket_view = whole.narrow(0, placement.offset, RealSize(parameter))
                                  .view(parameter.scalar_type())
                                  .as_strided(parameter.sizes(), StridesFor(parameter));
      placement.gradient = placement.bucket_view.detach();
    }
  }
  ResizeTail();
}

void Gradients::ZeroBuckets() {
  for (const Bucket& bucket : buckets_) bucket.values[0].zero_();
}

void Gradients::ResizeTail() {
  Bucket& last = buckets_.back();
  last.pieces = {last_bucket_.narrow(0, 0, last.size + storage_.tail_size)};
  tail_ = last_bucket_.narrow(0, last.size, storage_.tail_size);
}

void Gradients::ResetGradFields() {
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
}

void Gradients::Unfreeze() {
  for (const at::Tensor& parameter : parameters_) parameter.requires_grad_(true);
}

void Gradients::Clear() {
  ResetGradFields();
  used_.assign(parameters_.size(), false);
  sparse_dims_.assign(parameters_.size(), 0);
  sealed_ = 0;
  if (storage_.flat) {
    for (Placement& placement : placements_) {
      if (placement.bucket_view.defined() &&
          !placement.gradient.is_alias_of(placement.bucket_view)) {
        placement.gradient = placement.bucket_view.detach();
      }
    }
    return;
  }
  for (Placement& placement : placements_) placement.gradient.reset();
  for (Bucket& bucket : buckets_) {
    bucket.pieces.clear();
    bucket.values.clear();
  }
  tail_.reset();
}

void Gradients::Backward(const at::Tensor& loss, const Scale& scale,
                         std::function<void(size_t)> on_complete) {
  ABSL_CHECK_EQ(sealed_, 0U) << "a backward pass follows sealing without a Clear()";
  ABSL_CHECK(storage_.flat || !on_complete);
  for (size_t index = 0; index < parameters_.size(); ++index) {
    if (parameters_[index].grad().defined()) Collect(index, scale);
  }
  if (!loss.requires_grad()) return;
  reached_.assign(parameters_.size(), false);
  ready_order_.clear();
  for (Bucket& bucket : buckets_) {
    bucket.pending = bucket.parameters.size();
    bucket.ungathered.clear();
    bucket.streams = {collective::CurrentStream(device_)};
  }
  on_complete_ = std::move(on_complete);
  const GradientHooks::GraphInfo graph = hooks_.Inspect(loss);
  if (on_complete_) {
    for (const size_t index : graph.unreached) --buckets_[placements_[index].bucket].pending;
  }
  // Scaling the loss and letting autograd accumulate is quicker, but the user's hooks and custom
  // functions would see the difference. If there are any, Collect() scales and adds afterwards.
  late_scale_.reset();
  if (graph.runs_users_code && (!IsOne(scale) || std::ranges::count(used_, true) > 0)) {
    late_scale_ = scale;
  }
  for (size_t index = 0; index < parameters_.size(); ++index) {
    Placement& placement = placements_[index];
    placement.in_grad = used_[index] && sparse_dims_[index] == 0 && !late_scale_;
    if (placement.in_grad) parameters_[index].mutable_grad() = placement.gradient;
  }
  in_backward_ = true;
  const absl::Cleanup leave = [this] {
    in_backward_ = false;
    ResetGradFields();
  };
  const at::Tensor wide = Widened(loss);
  wide.backward(InitialGradient(wide, late_scale_ ? 1.0 : scale));
  if (storage_.flat) {
    for (Bucket& bucket : buckets_) Gather(bucket);
    return;
  }
  for (const size_t index : ready_order_) {
    Placement& placement = placements_[index];
    if (placement.in_grad)
      placement.gradient = AsOwnBlock(parameters_[index].grad(), parameters_[index]);
  }
}

// Moves what is in a parameter's .grad into its sum.
void Gradients::Collect(size_t index, const Scale& scale) {
  const c10::NoGradGuard no_grad;
  at::Tensor term = std::exchange(parameters_[index].mutable_grad(), {});
  const int64_t sparse_dim = term.is_sparse() ? term.sparse_dim() : 0;
  if (term.is_sparse()) term = MarkAbsentRows(term);
  if (!IsOne(scale)) term = std::visit([&](const auto& factor) { return term.mul(factor); }, scale);
  at::Tensor& sum = placements_[index].gradient;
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
  if (!in_backward_) return;  // The program is running a backward pass of its own.
  Placement& placement = placements_[index];
  const at::Tensor& gradient = parameters_[index].grad();
  if (!gradient.defined()) return;
  TORCH_CHECK(placement.bucket >= sealed_,
              "a parameter got a second gradient after its all-reduce had begun, as happens when "
              "backward passes are nested; use checkpoint(..., use_reentrant=False)");
  if (!placement.in_grad && (late_scale_ || used_[index] || gradient.is_sparse())) {
    Collect(index, late_scale_.value_or(1.0));
  } else {
    used_[index] = placement.in_grad = true;
  }
  if (reached_[index]) {
    placement.repeats = true;
    std::erase(ready_order_, index);
  }
  reached_[index] = true;
  ready_order_.push_back(index);
  if (!storage_.flat) return;

  Bucket& bucket = buckets_[placement.bucket];
  if (placement.in_grad && !gradient.is_same(placement.gradient) &&
      (!placement.repeats || !std::ranges::count(bucket.ungathered, index))) {
    bucket.ungathered.push_back(index);
  }
  if (const c10::Stream stream = collective::CurrentStream(device_);
      !std::ranges::count(bucket.streams, stream)) {
    bucket.streams.push_back(stream);
  }
  if (placement.repeats) return;
  // Gathering at once frees the gradient tensors that autograd has allocated.
  if (--bucket.pending == 0) Gather(bucket);
  while (on_complete_ && sealed_ + 1 < buckets_.size() && buckets_[sealed_].pending == 0) {
    SealNext();
    on_complete_(sealed_ - 1);
  }
}

// Copies the bucket's ungathered gradients into it. Afterwards the current stream has waited for
// every gradient that the pass has given the bucket so far.
void Gradients::Gather(Bucket& bucket) {
  const c10::Stream current = collective::CurrentStream(device_);
  bool from_other_streams = false;
  for (const c10::Stream stream : bucket.streams) {
    if (stream == current) continue;
    collective::QueueBehind(collective::RecordEvent(stream), current);
    from_other_streams = true;
  }
  if (bucket.ungathered.empty()) return;
  bucket.streams = {current};

  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> sources;
  for (const size_t index : std::exchange(bucket.ungathered, {})) {
    targets.push_back(placements_[index].gradient);
    const at::Tensor made = std::exchange(parameters_[index].mutable_grad(), targets.back());
    // Otherwise the stream that made the gradient could reuse its memory while the copy still reads
    // it.
    if (from_other_streams) made.record_stream(current);
    sources.push_back(made);
  }
  at::_foreach_copy_(targets, sources);
}

void Gradients::SealNext() {
  ABSL_CHECK_LT(sealed_, buckets_.size());
  Bucket& bucket = buckets_[sealed_++];
  if (storage_.flat && in_backward_) Gather(bucket);
  std::vector<at::Tensor> unused;
  for (const size_t index : bucket.parameters) {
    at::Tensor& gradient = placements_[index].gradient;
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

size_t Gradients::SealRemaining() {
  const size_t first = sealed_;
  while (sealed_ < buckets_.size()) SealNext();
  return first;
}

at::Tensor Gradients::SquaredNorm() const {
  ABSL_CHECK_EQ(sealed_, buckets_.size());
  if (storage_.flat) return norms_.sum();
  double sum = 0;
  for (const Bucket& bucket : buckets_) {
    for (const at::Tensor& values : bucket.values) sum += SquaredNormOnHost(values);
  }
  return at::scalar_tensor(sum, at::kDouble).to(at::kFloat);
}

void Gradients::Publish(const std::vector<bool>& used_anywhere, double scale,
                        const std::vector<int64_t>& sparse_dims) {
  ABSL_CHECK_EQ(sealed_, buckets_.size());
  ABSL_CHECK_EQ(used_anywhere.size(), parameters_.size());
  for (const Bucket& bucket : buckets_) {
    if (scale != 1 && !bucket.values.empty()) at::_foreach_mul_(bucket.values, scale);
  }
  for (size_t index = 0; index < parameters_.size(); ++index) {
    at::Tensor& gradient = parameters_[index].mutable_grad();
    gradient = used_anywhere[index] ? placements_[index].gradient : at::Tensor();
    if (!sparse_dims.empty() && sparse_dims[index] > 0)
      gradient = DropAbsentRows(gradient, sparse_dims[index]);
  }
}

}  // namespace lockstep::engine
