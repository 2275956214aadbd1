// The sender broadcasts a safetensors header, whose names are PART/NAME, then the tensors' bytes as
// one stream in chunks, and then the hash of both.

#include "worker/engine/transfer.h"

#include <algorithm>
#include <string>
#include <vector>

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <absl/strings/str_split.h>
#include <c10/core/GradMode.h>

#include "common/hash.h"
#include "common/status.h"
#include "worker/engine/control.h"
#include "worker/engine/tensors.h"
#include "worker/torch_types.h"

namespace lockstep::engine {
namespace {

// Small enough to stay in the CPU's cache from being packed to being hashed and sent.
constexpr int64_t kChunkBytes = 4 << 20;

at::Tensor AsBytes(const at::Tensor& contiguous) {
  // A tensor of one element or none counts as contiguous with any stride.
  return contiguous.as_strided({contiguous.numel()}, {1}).view(at::kByte);
}

class Channel {
 public:
  Channel(collective::Group& group, int source, c10::Device device)
      : group_(group), source_(source), device_(device) {}

  at::Tensor NewBytes(int64_t size) const {
    return at::empty({size}, at::TensorOptions(device_).dtype(at::kByte));
  }

  absl::Status Broadcast(const at::Tensor& tensor) {
    Beat(v1::ACTIVITY_TRANSFERRING);
    group_.Start(collective::Operation::Broadcast(tensor, source_));
    const absl::Status status = group_.Wait();
    Beat(v1::ACTIVITY_COPYING);
    return status;
  }

  // Returns the sender's `text`.
  absl::StatusOr<std::string> BroadcastText(std::string text) {
    const at::Tensor size =
        at::full({1}, std::ssize(text), at::TensorOptions(device_).dtype(at::kLong));
    RETURN_IF_ERROR(Broadcast(size));
    text.resize(size.item<int64_t>());
    const at::Tensor bytes = CopyOfBytes(text).to(device_);
    RETURN_IF_ERROR(Broadcast(bytes));
    return std::string(BytesOf(bytes.cpu()));
  }

 private:
  collective::Group& group_;
  const int source_;
  const c10::Device device_;
};

// Reads or writes a list of tensors as one stream of bytes.
class ByteStream {
 public:
  explicit ByteStream(std::vector<at::Tensor> tensors) : tensors_(std::move(tensors)) {}

  // Calls `copy` with each next piece of the stream and the piece of `chunk` that matches it.
  void Advance(const at::Tensor& chunk,
               absl::FunctionRef<void(const at::Tensor&, const at::Tensor&)> copy) {
    for (int64_t done = 0; done < chunk.numel();) {
      // A tensor that is not contiguous is copied here, so only one such copy exists at a time.
      while (!rest_.defined() || rest_.numel() == 0) {
        rest_ = AsBytes(tensors_.at(next_++).contiguous());
      }
      const int64_t size = std::min(rest_.numel(), chunk.numel() - done);
      copy(rest_.narrow(0, 0, size), chunk.narrow(0, done, size));
      rest_ = rest_.narrow(0, size, rest_.numel() - size);
      done += size;
    }
  }

 private:
  std::vector<at::Tensor> tensors_;
  size_t next_ = 0;
  at::Tensor rest_;
};

// A contiguous tensor for `view` to be received into: the one that `state` has, if that fits.
at::Tensor Target(const checkpoint::TensorView& view, const std::string& name, StateDict& state) {
  const auto own = state.find(name);
  if (own != state.end() && own->second.is_contiguous() && own->second.sizes() == view.shape &&
      own->second.scalar_type() == TypeNamed(view.dtype)) {
    return own->second;
  }
  return at::empty(view.shape, TypeNamed(view.dtype));
}

}  // namespace

absl::StatusOr<int64_t> TransferState(State& state, TransferRole role, collective::Group& group,
                                      int source, c10::Device device) {
  const c10::NoGradGuard no_grad;
  Beat(v1::ACTIVITY_COPYING);
  const bool sends = role == TransferRole::kSend;
  const bool receives =
      role == TransferRole::kReceiveInPlace || role == TransferRole::kReceiveStaged;
  State::Tensors own =
      sends || role == TransferRole::kReceiveInPlace ? state.Collect() : State::Tensors();

  std::vector<checkpoint::TensorView> views;
  std::vector<at::Tensor> tensors;
  if (sends) {
    for (const auto& [part, dict] : own) {
      for (const auto& [name, tensor] : dict) {
        views.push_back(DescribeTensor(absl::StrCat(part, "/", name), tensor));
        tensors.push_back(tensor);
      }
    }
  }
  Channel channel(group, source, device);
  ASSIGN_OR_RETURN(const std::string header,
                   channel.BroadcastText(checkpoint::EncodeHeader(views)));
  ASSIGN_OR_RETURN(views, checkpoint::DecodeHeader(header));

  State::Tensors received;
  int64_t total_bytes = 0;
  for (const checkpoint::TensorView& view : views) {
    total_bytes += static_cast<int64_t>(*checkpoint::ByteSize(view.dtype, view.shape));
    if (!receives) continue;
    const std::pair<std::string, std::string> name =
        absl::StrSplit(view.name, absl::MaxSplits('/', 1));
    // In any other part, two names may share their memory here though they do not on the sender.
    if (name.first != checkpoint::kModelPart && name.first != kOptimizerPart) own.erase(name.first);
    tensors.push_back(received[name.first][name.second] =
                          Target(view, name.second, own[name.first]));
  }

  Hasher hasher;
  hasher.Add(header);
  ByteStream stream(std::move(tensors));
  // The backend only ever sees this buffer, so an abandoned broadcast cannot write to the state.
  const at::Tensor buffer = channel.NewBytes(std::min(total_bytes, kChunkBytes));
  for (int64_t bytes_left = total_bytes; bytes_left > 0; bytes_left -= kChunkBytes) {
    const at::Tensor chunk = buffer.narrow(0, 0, std::min(bytes_left, kChunkBytes));
    if (sends) {
      stream.Advance(chunk,
                     [](const at::Tensor& mine, const at::Tensor& piece) { piece.copy_(mine); });
    }
    RETURN_IF_ERROR(channel.Broadcast(chunk));
    if (sends || receives) hasher.Add(BytesOf(chunk.cpu()));
    if (receives) {
      stream.Advance(chunk,
                     [](const at::Tensor& mine, const at::Tensor& piece) { mine.copy_(piece); });
    }
  }
  ASSIGN_OR_RETURN(const std::string hash, channel.BroadcastText(hasher.Hex()));
  if (!receives) return total_bytes;
  if (hash != hasher.Hex()) {
    return absl::DataLossError("the state was damaged on its way from a peer");
  }
  state.Load(received);
  return total_bytes;
}

}  // namespace lockstep::engine
