#include "worker/engine/tally.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <span>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/isfinite.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "worker/engine/runtime.h"

namespace lockstep::engine {
namespace {

// The tail holds what is known on the host, then what is known on the device, then the buffers:
//
//   weight / kLimb | weight % kLimb | bad weight | halt | used, for each parameter | pace, for each
//   rank non-finite | rank * non-finite | rank^2 * non-finite | loss sum | each metric's sum
constexpr int64_t kHostFields = 4;
constexpr int64_t kFlagFields = 3;
constexpr double kLimb = 4096;

}  // namespace

at::Tensor StackValues(const Loss& loss, c10::Device device) {
  const auto scalar = [&](const at::Tensor& value) {
    const at::Tensor number = value.detach().reshape({}).to(at::kFloat);
    // A copy from the host would wait for the device, and filling does not.
    return number.device() == device ? number
                                     : at::full({}, number.item(), number.options().device(device));
  };
  std::vector<at::Tensor> values{scalar(loss.value)};
  for (const auto& [name, value] : loss.metrics) values.push_back(scalar(value));
  return at::stack(values);
}

Tally::Tally(std::vector<std::string> metrics, int64_t parameters, int trainers,
             int64_t packed_buffers, c10::Device device)
    : metrics_(std::move(metrics)),
      device_(device),
      paces_offset_(kHostFields + parameters),
      host_size_(paces_offset_ + trainers),
      device_size_(kFlagFields + 1 + std::ssize(metrics_)),
      packed_buffers_(packed_buffers),
      sums_(at::zeros({1 + std::ssize(metrics_)}, at::TensorOptions(device).dtype(at::kFloat))) {}

void Tally::Clear() {
  weight_ = 0;
  device_weights_.clear();
  sums_.zero_();
  buffers_.reset();
}

void Tally::CheckMetrics(const Loss& loss) const {
  if (!std::ranges::equal(std::views::keys(loss.metrics), metrics_)) {
    Refuse(absl::StrCat(
        "the loss function gave the metrics [", absl::StrJoin(std::views::keys(loss.metrics), ", "),
        "] after [", absl::StrJoin(metrics_, ", "), "]; give the same ones for every micro-batch"));
  }
}

void Tally::Add(const Loss& loss, double weight) {
  CheckMetrics(loss);
  weight_ += weight;
  sums_.add_(StackValues(loss, device_), weight);
}

void Tally::Add(const Loss& loss, const at::Tensor& weight) {
  CheckMetrics(loss);
  device_weights_.push_back(weight);
  sums_.add_(StackValues(loss, device_).mul_(weight));
}

void Tally::WriteDeviceWeights(const at::Tensor& tail) const {
  const at::Tensor weights = at::stack(device_weights_);
  const at::Tensor total = weights.sum().add_(weight_);
  const at::Tensor bad = weights.gt(0).logical_and_(weights.lt(INFINITY)).all().logical_not_();
  tail.narrow(0, 0, 3).copy_(
      at::stack({total.div(kLimb).floor_(), total.fmod(kLimb), bad.to(at::kDouble)}));
}

void Tally::Write(const Gradients& gradients, const Remarks& remarks) const {
  const at::Tensor& tail = gradients.tail();
  const at::Tensor host = at::zeros({host_size_ + kFlagFields},
                                    at::TensorOptions(at::kFloat).pinned_memory(!device_.is_cpu()));
  const std::span values(host.data_ptr<float>(), host.numel());
  values[0] = static_cast<float>(std::floor(weight_ / kLimb));
  values[1] = static_cast<float>(std::fmod(weight_, kLimb));
  values[3] = remarks.halt ? 1 : 0;
  std::ranges::copy(gradients.used(), values.begin() + kHostFields);
  values[paces_offset_ + remarks.rank] = remarks.pace;
  const auto rank = static_cast<float>(remarks.rank);
  values[host_size_] = 1;
  values[host_size_ + 1] = rank;
  values[host_size_ + 2] = rank * rank;
  tail.narrow(0, 0, host.numel()).copy_(host, /*non_blocking=*/true);
  if (!device_weights_.empty()) WriteDeviceWeights(tail);

  tail.narrow(0, host_size_, kFlagFields)
      .mul_(at::isfinite(gradients.SquaredNorm().add(sums_[0])).logical_not());
  tail.narrow(0, host_size_ + kFlagFields, sums_.numel()).copy_(sums_);
  const at::Tensor buffers = tail.narrow(0, host_size_ + device_size_, packed_buffers_);
  if (buffers_.defined()) {
    buffers.copy_(buffers_);
  } else {
    buffers.zero_();
  }
}

void Tally::Download(const at::Tensor& tail) {
  const at::Tensor sums = tail.narrow(0, 0, host_size_ + device_size_);
  downloaded_ = device_.is_cpu()
                    ? sums
                    : at::empty(sums.sizes(), at::TensorOptions(at::kFloat).pinned_memory(true))
                          .copy_(sums, /*non_blocking=*/true);
  summed_buffers_ = tail.narrow(0, sums.numel(), packed_buffers_);
}

Totals Tally::Read() const {
  const std::span<const float> values(downloaded_.const_data_ptr<float>(), downloaded_.numel());
  const std::span<const float> flags = values.subspan(host_size_, kFlagFields);
  const std::span<const float> sums = values.subspan(host_size_ + kFlagFields);

  Totals totals{.weight = (values[0] * kLimb) + values[1],
                .halt = values[3] > 0,
                .bad_weight = values[2] > 0,
                .non_finite = flags[0] > 0};
  for (const float count : values.subspan(kHostFields, paces_offset_ - kHostFields)) {
    totals.used.push_back(count > 0);
  }
  totals.paces.assign(values.begin() + paces_offset_, values.begin() + host_size_);
  // The flagged ranks are all the same one exactly if their variance is zero.
  if (totals.non_finite && double{flags[0]} * flags[2] == double{flags[1]} * flags[1]) {
    totals.culprit = static_cast<int>(flags[1] / flags[0]);
  }
  totals.loss = sums[0] / totals.weight;
  for (size_t i = 0; i < metrics_.size(); ++i) {
    totals.metrics[metrics_[i]] = sums[i + 1] / totals.weight;
  }
  totals.buffers = summed_buffers_;
  return totals;
}

}  // namespace lockstep::engine
