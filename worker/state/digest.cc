#include "worker/state/digest.h"

#include <algorithm>
#include <bit>
#include <utility>

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <c10/core/GradMode.h>

#include "checkpoint/store.h"
#include "worker/collective/streams.h"
#include "worker/replica/byte_stream.h"
#include "worker/state/tensors.h"

namespace lockstep::engine {
namespace {

// On a GPU the bytes are hashed in chunks, each of which is a matrix of 64-bit words.
constexpr int64_t kDigestColumns = 512;
constexpr int64_t kDigestRows = 8192;
constexpr int64_t kDigestRowBytes = kDigestColumns * 8;
// This is 2^64 divided by the golden ratio.
constexpr auto kScramble = std::bit_cast<int64_t>(0x9e3779b97f4a7c15);

// The model's tensors are hashed in this many groups. More would name a differing tensor more
// exactly, but would make every trainer's status longer.
constexpr int64_t kModelPieces = 16;

// A product changes only the bits above the lowest that differs, so the high half is folded down.
at::Tensor Folded(const at::Tensor& words) {
  return words.bitwise_right_shift(32).bitwise_xor_(words);
}

std::string NameRange(const std::string& first, const std::string& last) {
  return first == last ? first : absl::StrCat(first, " to ", last);
}

}  // namespace

uint64_t ShortHash(const Hasher& hasher) {
  return std::stoull(hasher.Hex().substr(16), nullptr, 16);
}

at::Tensor Digester::Digest(std::vector<at::Tensor> tensors) {
  const c10::NoGradGuard no_grad;
  if (device_.is_cpu()) {
    Hasher hasher;
    for (const at::Tensor& tensor : tensors) hasher.Add(BytesOf(tensor.contiguous()));
    return at::scalar_tensor(std::bit_cast<int64_t>(ShortHash(hasher)), at::kLong);
  }
  const auto words = at::TensorOptions(device_).dtype(at::kLong);
  if (!factors_.defined()) {
    const at::Tensor counts = at::arange(1, kDigestColumns + kDigestRows + 1, words);
    factors_ = Folded(Folded(counts.mul(kScramble)).mul_(kScramble)).bitwise_or_(1);
  }
  int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += static_cast<int64_t>(tensor.nbytes());
  ByteStream stream(std::move(tensors));
  at::Tensor digest;
  for (int64_t left = RoundUp(bytes, kDigestRowBytes) / kDigestRowBytes; left > 0;
       left -= kDigestRows) {
    const int64_t rows = std::min(left, kDigestRows);
    const at::Tensor chunk = at::empty({rows, kDigestColumns}, words);
    stream.Read(AsBytes(chunk));
    const at::Tensor by_row = Folded(chunk).mul_(factors_.narrow(0, 0, kDigestColumns)).sum(1);
    const at::Tensor sum = Folded(by_row).mul_(factors_.narrow(0, kDigestColumns, rows)).sum();
    digest = digest.defined() ? digest.mul_(kScramble).add_(sum) : sum;
  }
  return digest.defined() ? digest : at::zeros({}, words);
}

StateDigest::StateDigest(const std::map<std::string, StateDict>& parts, c10::Device device) {
  Digester digester(device);
  std::vector<at::Tensor> digests;
  const auto add = [&](const std::string& piece, auto begin, auto end) {
    Hasher hasher;
    std::vector<at::Tensor> remote;
    for (const auto& [name, tensor] : std::ranges::subrange(begin, end)) {
      hasher.Add(absl::StrCat(name, "[", absl::StrJoin(tensor.sizes(), ","), "]"));
      if (tensor.is_cpu()) {
        hasher.Add(BytesOf(tensor.contiguous()));
      } else {
        remote.push_back(tensor);
      }
    }
    of_host_tensors_[piece] = ShortHash(hasher);
    if (remote.empty()) return;
    on_device_.push_back(piece);
    digests.push_back(digester.Digest(std::move(remote)));
  };
  for (const auto& [part, state] : parts) {
    if (part != checkpoint::kModelPart) {
      add(absl::StrCat("the part '", part, "'"), state.begin(), state.end());
      continue;
    }
    const int64_t group = RoundUp(std::ssize(state), kModelPieces) / kModelPieces;
    for (auto begin = state.begin(); begin != state.end();) {
      const auto end = std::ranges::next(begin, group, state.end());
      add("the model's " + NameRange(begin->first, std::prev(end)->first), begin, end);
      begin = end;
    }
  }
  if (digests.empty()) return;
  downloaded_ = at::empty({std::ssize(digests)}, at::TensorOptions(at::kLong).pinned_memory(true))
                    .copy_(at::stack(digests), /*non_blocking=*/true);
  done_ = collective::RecordEvent(collective::CurrentStream(device));
}

std::map<std::string, uint64_t> StateDigest::Read() const {
  if (done_ != nullptr && !done_->query()) done_->synchronize();
  std::map<std::string, uint64_t> pieces = of_host_tensors_;
  for (size_t index = 0; index < on_device_.size(); ++index) {
    pieces[on_device_[index]] ^=
        std::bit_cast<uint64_t>(downloaded_.const_data_ptr<int64_t>()[index]);
  }
  return pieces;
}

SpotCheck::SpotCheck(const NamedTensors& parameters, int64_t step) {
  const c10::NoGradGuard no_grad;
  int64_t total = 0;
  for (const auto& [name, parameter] : parameters)
    total += static_cast<int64_t>(parameter.nbytes());
  const int64_t begin = total * (step % kPeriod) / kPeriod;
  const int64_t end = total * ((step % kPeriod) + 1) / kPeriod;
  std::string first;
  for (int64_t offset = 0; const auto& [name, parameter] : parameters) {
    const int64_t from = std::max<int64_t>(begin - offset, 0);
    const int64_t to = std::min(end - offset, static_cast<int64_t>(parameter.nbytes()));
    offset += static_cast<int64_t>(parameter.nbytes());
    if (from >= to) continue;
    const at::Tensor dense =
        parameter.is_non_overlapping_and_dense() ? parameter : parameter.contiguous();
    bytes.push_back(AsBytes(dense).slice(0, from, to));
    if (first.empty()) first = name;
    subject = "the model's " + NameRange(first, name);
  }
}

}  // namespace lockstep::engine
