#include "worker/step/step_totals.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <ranges>
#include <span>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/isfinite.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <absl/log/absl_check.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "common/job/job_spec.h"
#include "worker/replica/byte_stream.h"
#include "worker/runtime/failure.h"

namespace lockstep::engine {
namespace {

// The tail holds what is known on the host, then what is known on the device, then the buffers:
//
//   host    the fields below
//           for each parameter, whether it is used
//           for each parameter, its sparse dimensions, or infinity if it is dense
//           a receipt for each lane of a stream
//           each rank's seconds per micro-batch
//   device  non-finite, rank * non-finite, rank^2 * non-finite
//           the loss's sum, and each metric's
//
// A hash goes in as a few digits and their squares. The sums of those give the variance over the
// trainers, which is zero exactly if all trainers have the same digits.
constexpr int64_t kHashDigits = 8;
constexpr int kDigitMask = 15;
static_assert(kDigitMask * kDigitMask * kMaxTrainers <= 1 << 24);

// The weight is split into a quotient and a remainder by kLimb, so that float32 holds the sums of
// both exactly.
constexpr int64_t kWeightOverLimb = 0;
constexpr int64_t kWeightModuloLimb = 1;
constexpr int64_t kBadWeight = 2;
constexpr int64_t kHalt = 3;
constexpr int64_t kCompare = 4;
constexpr int64_t kInterrupt = 5;
// This field counts the trainers that have given the two hashes.
constexpr int64_t kHashes = 6;
constexpr int64_t kLayoutHash = 7;
constexpr int64_t kSpotHash = kLayoutHash + (2 * kHashDigits);
constexpr int64_t kHostFields = kSpotHash + (2 * kHashDigits);
constexpr int64_t kFlagFields = 3;
constexpr double kLimb = 4096;

// A receipt is four numbers, each of which goes in as four digits of 16 bits.
using ReceiptDigits = std::array<uint16_t, 16>;
using ReceiptNumbers = std::array<int64_t, 4>;
constexpr int64_t kReceiptFields = std::tuple_size_v<ReceiptDigits>;

void WriteReceipt(const Receipt& receipt, std::span<float> fields) {
  const auto& [shard, sample, ended] = receipt.next;
  const ReceiptNumbers numbers{receipt.samples, shard, sample, ended ? 1 : 0};
  std::ranges::copy(std::bit_cast<ReceiptDigits>(numbers), fields.begin());
}

Receipt ReadReceipt(std::span<const float> fields) {
  ReceiptDigits digits{};
  std::ranges::transform(fields.first(kReceiptFields), digits.begin(),
                         [](float digit) { return static_cast<uint16_t>(digit); });
  const auto [samples, shard, sample, ended] = std::bit_cast<ReceiptNumbers>(digits);
  return {.samples = samples, .next = {shard, sample, ended != 0}};
}

void WriteHash(uint64_t hash, std::span<float> fields) {
  for (int64_t index = 0; index < kHashDigits; ++index, hash >>= 8U) {
    fields[index] = static_cast<float>(hash & unsigned{kDigitMask});
    fields[kHashDigits + index] = fields[index] * fields[index];
  }
}

void WriteHash(const at::Tensor& hash, const at::Tensor& fields) {
  const at::Tensor both = fields.view({2, kHashDigits});
  both.copy_(AsBytes(hash).bitwise_and(kDigitMask));
  both[1].square_();
}

bool HashesDiffer(std::span<const float> sums, double count) {
  for (int64_t index = 0; index < kHashDigits; ++index) {
    if (count * sums[kHashDigits + index] != double{sums[index]} * sums[index]) return true;
  }
  return false;
}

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

TailPacker::TailPacker(std::vector<std::string> metrics, int64_t parameters, int trainers,
                       int64_t packed_buffers, c10::Device device, int64_t receipts)
    : metrics_(std::move(metrics)),
      device_(device),
      parameters_(parameters),
      receipts_offset_(kHostFields + (2 * parameters)),
      timings_offset_(receipts_offset_ + (receipts * kReceiptFields)),
      host_size_(timings_offset_ + trainers),
      device_size_(kFlagFields + 1 + std::ssize(metrics_)),
      packed_buffers_(packed_buffers),
      sums_(at::zeros({1 + std::ssize(metrics_)}, at::TensorOptions(device).dtype(at::kFloat))),
      used_sums_(sums_) {}

void TailPacker::Expect(const std::vector<std::string>& metrics) {
  if (metrics == metrics_) return;
  metrics_ = metrics;
  used_sums_ = sums_.narrow(0, 0, 1 + std::ssize(metrics));
}

void TailPacker::Clear() {
  receipts_.clear();
  weight_ = 0;
  device_weights_.clear();
  sums_.zero_();
  buffers_.reset();
}

void TailPacker::CheckMetrics(const Loss& loss) const {
  if (!std::ranges::equal(std::views::keys(loss.metrics), metrics_)) {
    FailJob(absl::StrCat(
        "the loss function gave the metrics [", absl::StrJoin(std::views::keys(loss.metrics), ", "),
        "] after [", absl::StrJoin(metrics_, ", "), "]; give the same ones for every micro-batch"));
  }
}

void TailPacker::Add(const Loss& loss, double weight) {
  CheckMetrics(loss);
  weight_ += weight;
  used_sums_.add_(StackValues(loss, device_), weight);
}

void TailPacker::Add(const Loss& loss, const at::Tensor& weight) {
  CheckMetrics(loss);
  device_weights_.push_back(weight);
  used_sums_.add_(StackValues(loss, device_).mul_(weight));
}

void TailPacker::WriteDeviceWeights(const at::Tensor& tail) const {
  const at::Tensor weights = at::stack(device_weights_);
  const at::Tensor total = weights.sum().add_(weight_);
  const at::Tensor bad = weights.gt(0).logical_and_(weights.lt(INFINITY)).all().logical_not_();
  tail.narrow(0, kWeightOverLimb, 3)
      .copy_(at::stack({total.div(kLimb).floor_(), total.fmod(kLimb), bad.to(at::kDouble)}));
}

void TailPacker::Write(const Gradients& gradients, const RankReport& report) const {
  const at::Tensor& tail = gradients.tail();
  ABSL_CHECK_EQ(tail.numel(), size());
  ABSL_CHECK_EQ(std::ssize(gradients.used()), parameters_);
  ABSL_CHECK_LT(timings_offset_ + report.rank, host_size_);
  const at::Tensor host = at::zeros({host_size_ + kFlagFields},
                                    at::TensorOptions(at::kFloat).pinned_memory(!device_.is_cpu()));
  const std::span values(host.data_ptr<float>(), host.numel());
  values[kWeightOverLimb] = static_cast<float>(std::floor(weight_ / kLimb));
  values[kWeightModuloLimb] = static_cast<float>(std::fmod(weight_, kLimb));
  values[kHalt] = report.requests.halt ? 1 : 0;
  values[kCompare] = report.requests.compare ? 1 : 0;
  values[kInterrupt] = report.requests.interrupt ? 1 : 0;
  const at::Tensor& spot_check = report.spot_check;
  if (spot_check.defined()) {
    values[kHashes] = 1;
    WriteHash(report.layout, values.subspan(kLayoutHash));
    if (spot_check.is_cpu())
      WriteHash(*spot_check.const_data_ptr<int64_t>(), values.subspan(kSpotHash));
  }
  for (int64_t index = 0; index < parameters_; ++index) {
    if (!gradients.used()[index]) continue;
    const int64_t sparse_dim = gradients.sparse_dims()[index];
    values[kHostFields + index] = 1;
    values[kHostFields + parameters_ + index] =
        sparse_dim > 0 ? static_cast<float>(sparse_dim) : INFINITY;
  }
  for (const auto& [index, receipt] : receipts_) {
    WriteReceipt(receipt, values.subspan(receipts_offset_ + (index * kReceiptFields)));
  }
  values[timings_offset_ + report.rank] = report.micro_batch_seconds;
  const auto rank = static_cast<float>(report.rank);
  values[host_size_] = 1;
  values[host_size_ + 1] = rank;
  values[host_size_ + 2] = rank * rank;
  tail.narrow(0, 0, host.numel()).copy_(host, /*non_blocking=*/true);
  if (!device_weights_.empty()) WriteDeviceWeights(tail);
  if (spot_check.defined() && !spot_check.is_cpu()) {
    WriteHash(spot_check, tail.narrow(0, kSpotHash, 2 * kHashDigits));
  }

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

void TailPacker::Download(const at::Tensor& tail) {
  const at::Tensor sums = tail.narrow(0, 0, host_size_ + device_size_);
  downloaded_ = device_.is_cpu()
                    ? sums
                    : at::empty(sums.sizes(), at::TensorOptions(at::kFloat).pinned_memory(true))
                          .copy_(sums, /*non_blocking=*/true);
  summed_buffers_ = tail.narrow(0, sums.numel(), packed_buffers_);
}

StepTotals TailPacker::Read() const {
  ABSL_CHECK(downloaded_.defined()) << "Read() comes before Download()";
  const std::span<const float> values(downloaded_.const_data_ptr<float>(), downloaded_.numel());
  const std::span<const float> flags = values.subspan(host_size_, kFlagFields);
  const std::span<const float> sums = values.subspan(host_size_ + kFlagFields);

  StepTotals totals{.weight = (values[kWeightOverLimb] * kLimb) + values[kWeightModuloLimb],
                    .requests = {.halt = values[kHalt] > 0,
                                 .compare = values[kCompare] > 0,
                                 .interrupt = values[kInterrupt] > 0},
                    .layouts_differ = HashesDiffer(values.subspan(kLayoutHash), values[kHashes]),
                    .parameters_differ = HashesDiffer(values.subspan(kSpotHash), values[kHashes]),
                    .bad_weight = values[kBadWeight] > 0,
                    .non_finite = flags[0] > 0};
  for (int64_t index = 0; index < parameters_; ++index) {
    const float users = values[kHostFields + index];
    const float sparse_dims = values[kHostFields + parameters_ + index];
    totals.used.push_back(users > 0);
    const bool sparse = users > 0 && std::isfinite(sparse_dims);
    totals.sparse_dims.push_back(sparse ? std::lround(sparse_dims / users) : 0);
  }
  for (int64_t field = receipts_offset_; field < timings_offset_; field += kReceiptFields) {
    totals.receipts.push_back(ReadReceipt(values.subspan(field)));
  }
  totals.timings.assign(values.begin() + timings_offset_, values.begin() + host_size_);
  // The flagged ranks are all the same one exactly if their variance is zero.
  if (totals.non_finite && double{flags[0]} * flags[2] == double{flags[1]} * flags[1]) {
    totals.non_finite_rank = static_cast<int>(flags[1] / flags[0]);
  }
  totals.loss = sums[0] / totals.weight;
  for (size_t i = 0; i < metrics_.size(); ++i) {
    totals.metrics[metrics_[i]] = sums[i + 1] / totals.weight;
  }
  totals.buffers = summed_buffers_;
  return totals;
}

}  // namespace lockstep::engine
