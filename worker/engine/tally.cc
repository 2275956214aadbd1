#include "worker/engine/tally.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <span>
#include <utility>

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
//   weight / kLimb | weight % kLimb | halt | used, for each parameter | pace, for each rank
//   non-finite | rank * non-finite | rank^2 * non-finite | loss sum | each metric's sum
constexpr int64_t kHostFields = 3;
constexpr int64_t kFlagFields = 3;
constexpr double kLimb = 4096;

}  // namespace

at::Tensor StackValues(const Loss& loss, c10::Device device) {
  const auto scalar = [&](const at::Tensor& value) {
    return value.detach().reshape({}).to(device, at::kFloat);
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
  sums_.zero_();
  buffers_.reset();
}

void Tally::Add(const Loss& loss, double weight) {
  if (!std::ranges::equal(std::views::keys(loss.metrics), metrics_)) {
    Refuse(absl::StrCat(
        "the loss function gave the metrics [", absl::StrJoin(std::views::keys(loss.metrics), ", "),
        "] after [", absl::StrJoin(metrics_, ", "), "]; give the same ones for every micro-batch"));
  }
  weight_ += weight;
  sums_.add_(StackValues(loss, device_), weight);
}

void Tally::Write(const Gradients& gradients, const Remarks& remarks) const {
  const at::Tensor& tail = gradients.tail();
  const at::Tensor host = at::zeros({host_size_ + kFlagFields},
                                    at::TensorOptions(at::kFloat).pinned_memory(!device_.is_cpu()));
  const std::span values(host.data_ptr<float>(), host.numel());
  values[0] = static_cast<float>(std::floor(weight_ / kLimb));
  values[1] = static_cast<float>(std::fmod(weight_, kLimb));
  values[2] = remarks.halt ? 1 : 0;
  std::ranges::copy(gradients.used(), values.begin() + kHostFields);
  values[paces_offset_ + remarks.rank] = remarks.pace;
  const auto rank = static_cast<float>(remarks.rank);
  values[host_size_] = 1;
  values[host_size_ + 1] = rank;
  values[host_size_ + 2] = rank * rank;
  tail.narrow(0, 0, host.numel()).copy_(host, /*non_blocking=*/true);

  tail.narrow(0, host_size_, kFlagFields)
      .mul_(at::isfinite(gradients.squared_norm().add(sums_[0])).logical_not());
  tail.narrow(0, host_size_ + kFlagFields, sums_.numel()).copy_(sums_);
  const at::Tensor buffers = tail.narrow(0, host_size_ + device_size_, packed_buffers_);
  if (buffers_.defined()) {
    buffers.copy_(buffers_);
  } else {
    buffers.zero_();
  }
}

Totals Tally::Read(const at::Tensor& tail) const {
  const at::Tensor host = tail.narrow(0, 0, host_size_ + device_size_).cpu();
  const std::span<const float> values(host.const_data_ptr<float>(), host.numel());
  const std::span<const float> flags = values.subspan(host_size_, kFlagFields);
  const std::span<const float> sums = values.subspan(host_size_ + kFlagFields);

  Totals totals{
      .weight = (values[0] * kLimb) + values[1], .halt = values[2] > 0, .non_finite = flags[0] > 0};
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
  totals.buffers = tail.narrow(0, host_size_ + device_size_, packed_buffers_);
  return totals;
}

}  // namespace lockstep::engine
