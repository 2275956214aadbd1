// The sender broadcasts a safetensors header. Then the tensors' bytes follow as one stream in
// chunks, and then a checksum of both.
//
// While one chunk travels, the sender packs the next and the receivers unpack the last. Where some
// members need nothing, NCCL passes each chunk along a *chain* from the sender through the
// receivers, so that it reaches nobody else.

#include "worker/replica/transfer.h"

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <vector>

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <absl/strings/str_split.h>
#include <c10/core/GradMode.h>

#include "common/base/hash.h"
#include "common/base/status.h"
#include "worker/collective/streams.h"
#include "worker/replica/byte_stream.h"
#include "worker/runtime/activity.h"
#include "worker/state/tensors.h"
#include "worker/torch_types.h"

namespace lockstep::engine {
namespace {

// On a CPU a chunk stays in the cache from being packed to being sent. On a GPU it takes much
// longer to send than to launch.
constexpr int64_t kCpuChunkBytes = 4 << 20;
constexpr int64_t kGpuChunkBytes = 64 << 20;

// The header names a tensor PLACE/PART/NAME, where PLACE is one of these.
constexpr std::string_view kOnDevice = "device";
constexpr std::string_view kOnHost = "host";

// Sums the 64-bit words at each position of a row, weighted by chunk. Unlike a hash it takes a few
// operators on any device. It shows any damage within one row, and chunks out of order.
class Checksum {
 public:
  static constexpr int64_t kRowBytes = 4096;

  Checksum(std::string_view header, c10::Device device) : sums_(at::zeros({kRowBytes}, at::kByte)) {
    std::ranges::copy(Hasher().Add(header).Hex(), static_cast<char*>(sums_.mutable_data_ptr()));
    sums_ = sums_.view(at::kLong).to(device);
  }

  // `chunk` must be whole rows.
  void Add(const at::Tensor& chunk) {
    constexpr int64_t kOddFactor = 1'000'003;
    sums_.mul_(kOddFactor).add_(chunk.view(at::kLong).view({-1, sums_.numel()}).sum(0));
  }

  const at::Tensor& sums() const { return sums_; }

 private:
  at::Tensor sums_;
};

// Decides how chunks get from the sender to the receivers. In each round, every link of a chain
// passes on the chunk that it got in the round before.
class Route {
 public:
  // All members must call it.
  static absl::StatusOr<Route> Agree(collective::Group& group, int source, bool receives) {
    Route route(group, source);
    // Gloo's abort can miss a half-sent message, which only its broadcast has a short timeout for.
    if (!group.uses_streams()) return route;
    const at::Tensor flags =
        at::zeros({group.size()}, at::TensorOptions(group.device()).dtype(at::kInt));
    flags[group.rank()].fill_(receives ? 1 : 0);
    group.Start(collective::Operation::AllReduce(flags));
    RETURN_IF_ERROR(group.Wait());
    const at::Tensor host = flags.cpu();
    route.chain_ = {source};
    for (int rank = 0; rank < group.size(); ++rank) {
      if (host.const_data_ptr<int>()[rank] != 0) route.chain_.push_back(rank);
    }
    if (std::ssize(route.chain_) == group.size()) route.chain_.clear();
    route.link_ = std::ranges::find(route.chain_, group.rank()) - route.chain_.begin();
    return route;
  }

  bool includes_this_member() const { return chain_.empty() || link_ < std::ssize(chain_); }
  // Whether this member sends what it has received, a round later.
  bool forwards() const { return link_ > 0 && link_ + 1 < std::ssize(chain_); }

  // Starts one round. The sender has no `incoming`, and any other no `outgoing` unless it forwards.
  void Start(const at::Tensor& incoming, const at::Tensor& outgoing) const {
    if (chain_.empty()) {
      group_->Start(
          collective::Operation::Broadcast(incoming.defined() ? incoming : outgoing, source_));
      return;
    }
    collective::Operation hop{.kind = collective::Operation::Kind::kAllToAll,
                              .output = incoming.defined() ? incoming : outgoing.narrow(0, 0, 0),
                              .input = outgoing.defined() ? outgoing : incoming.narrow(0, 0, 0),
                              .output_sizes = std::vector<int64_t>(group_->size()),
                              .input_sizes = std::vector<int64_t>(group_->size())};
    if (incoming.defined()) hop.output_sizes[chain_[link_ - 1]] = incoming.numel();
    if (outgoing.defined()) hop.input_sizes[chain_[link_ + 1]] = outgoing.numel();
    group_->Start(std::move(hop));
  }

 private:
  Route(collective::Group& group, int source) : group_(&group), source_(source) {}

  collective::Group* group_;
  int source_;
  // The chain lists the ranks from the sender on. It is empty for a broadcast.
  std::vector<int> chain_;
  int64_t link_ = 0;
};

// Returns the sender's `text`.
absl::StatusOr<std::string> BroadcastText(std::string text, collective::Group& group, int source) {
  const auto broadcast = [&](const at::Tensor& tensor) {
    BeginActivity(v1::ACTIVITY_TRANSFERRING);
    group.Start(collective::Operation::Broadcast(tensor, source));
    return group.Wait();
  };
  const at::Tensor size =
      at::full({1}, std::ssize(text), at::TensorOptions(group.device()).dtype(at::kLong));
  RETURN_IF_ERROR(broadcast(size));
  text.resize(size.item<int64_t>());
  const at::Tensor bytes = CopyOfBytes(text).to(group.device());
  RETURN_IF_ERROR(broadcast(bytes));
  return std::string(BytesOf(bytes.cpu()));
}

// Puts the tensors of `own` into `tensors`, and returns their header. Those on the host come last,
// since copying one waits for the device.
std::string ListForSending(const State::Tensors& own, std::vector<at::Tensor>& tensors) {
  std::vector<checkpoint::TensorView> views;
  for (const std::string_view place : {kOnDevice, kOnHost}) {
    for (const auto& [part, dict] : own) {
      for (const auto& [name, tensor] : dict) {
        if (tensor.is_cpu() != (place == kOnHost)) continue;
        views.push_back(DescribeTensor(absl::StrCat(place, "/", part, "/", name), tensor));
        tensors.push_back(tensor);
      }
    }
  }
  return checkpoint::EncodeHeader(views);
}

// Returns a contiguous tensor to receive `view` into: the one that `state` has, if that fits and
// is not `taken`. Two names may share their memory here though they do not on the sender.
at::Tensor Target(const checkpoint::TensorView& view, const std::string& name, StateDict& state,
                  c10::Device device, std::set<const void*>& taken) {
  const at::ScalarType type = TypeNamed(view.dtype);
  const auto own = state.find(name);
  if (own != state.end() && own->second.is_contiguous() && own->second.sizes() == view.shape &&
      own->second.scalar_type() == type && taken.insert(own->second.const_data_ptr()).second) {
    return own->second;
  }
  return at::empty(view.shape, at::TensorOptions(device).dtype(type));
}

// Gives `tensors` one for each of `views`, and returns the same ones by part and name.
State::Tensors ListForReceiving(const std::vector<checkpoint::TensorView>& views,
                                State::Tensors own, c10::Device device,
                                std::vector<at::Tensor>& tensors) {
  // The tensors of any other part may be the model's, or the program's own.
  std::erase_if(own, [](const auto& part) {
    return part.first != checkpoint::kModelPart && part.first != kOptimizerPart;
  });
  const auto list_on = [&](c10::Device home) {
    tensors.clear();
    State::Tensors received;
    std::set<const void*> taken;
    for (const checkpoint::TensorView& view : views) {
      const std::array<std::string, 3> path = absl::StrSplit(view.name, absl::MaxSplits('/', 2));
      const auto& [place, part, name] = path;
      tensors.push_back(received[part][name] = Target(
                            view, name, own[part], place == kOnDevice ? home : c10::kCPU, taken));
    }
    return received;
  };
  try {
    return list_on(device);
  } catch (const c10::OutOfMemoryError&) {
    return list_on(c10::kCPU);  // A GPU need not have room for a second state.
  }
}

// Returns room for two chunks of a state of `bytes`. The backend only ever sees these, so an
// abandoned transfer cannot write to the state.
at::Tensor NewChunkBuffers(int64_t bytes, c10::Device device) {
  const int64_t chunk_bytes = std::clamp(RoundUp(bytes, Checksum::kRowBytes), Checksum::kRowBytes,
                                         device.is_cpu() ? kCpuChunkBytes : kGpuChunkBytes);
  return at::empty({2, chunk_bytes}, at::TensorOptions(device).dtype(at::kByte));
}

// Moves `bytes` of the sender's stream into those of the receivers.
absl::Status MoveChunks(ByteStream stream, int64_t bytes, const at::Tensor& buffers,
                        TransferRole role, const Route& route, collective::Group& group,
                        Checksum& checksum) {
  bytes = RoundUp(bytes, Checksum::kRowBytes);
  const int64_t chunk_bytes = buffers.size(1);
  const int64_t chunks = RoundUp(bytes, chunk_bytes) / chunk_bytes;
  const auto chunk = [&](int64_t index) {
    if (index < 0 || index >= chunks) return at::Tensor();
    return buffers[index % 2].narrow(0, 0, std::min(chunk_bytes, bytes - (index * chunk_bytes)));
  };

  const bool sends = role == TransferRole::kSend;
  std::shared_ptr<c10::Event> last_round;
  for (int64_t round = 0; round <= chunks; ++round) {
    const at::Tensor current = chunk(round);
    const at::Tensor previous = chunk(round - 1);
    const at::Tensor incoming = sends ? at::Tensor() : current;
    const at::Tensor outgoing = sends || route.forwards() ? previous : at::Tensor();
    if (incoming.defined() || outgoing.defined()) route.Start(incoming, outgoing);
    // The host stays one round ahead of a GPU, so that its heartbeats show how the transfer
    // advances.
    if (last_round != nullptr) last_round->synchronize();
    BeginActivity(v1::ACTIVITY_COPYING);
    if (sends && current.defined()) {
      stream.Read(current);
      checksum.Add(current);
    } else if (!sends && role != TransferRole::kStandBy && previous.defined()) {
      stream.Write(previous);
      checksum.Add(previous);
    }
    BeginActivity(v1::ACTIVITY_TRANSFERRING);
    RETURN_IF_ERROR(group.Fence());
    last_round = collective::RecordEvent(collective::CurrentStream(group.device()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> TransferState(State& state, TransferRole role, collective::Group& group,
                                      int source) {
  const c10::NoGradGuard no_grad;
  const bool sends = role == TransferRole::kSend;
  const bool receives = !sends && role != TransferRole::kStandBy;
  ASSIGN_OR_RETURN(const Route route, Route::Agree(group, source, receives));

  BeginActivity(v1::ACTIVITY_COPYING);
  State::Tensors own =
      sends || role == TransferRole::kReceiveInPlace ? state.Collect() : State::Tensors();
  std::vector<at::Tensor> tensors;
  ASSIGN_OR_RETURN(const std::string header,
                   BroadcastText(sends ? ListForSending(own, tensors) : "", group, source));
  ASSIGN_OR_RETURN(const auto views, checkpoint::DecodeHeader(header));
  int64_t bytes = 0;
  for (const checkpoint::TensorView& view : views) {
    bytes += static_cast<int64_t>(*checkpoint::ByteSize(view.dtype, view.shape));
  }

  Checksum checksum(header, group.device());
  State::Tensors received;
  if (route.includes_this_member()) {
    // These come first, since a second state may take all the memory that is left.
    const at::Tensor buffers = NewChunkBuffers(bytes, group.device());
    if (receives) received = ListForReceiving(views, std::move(own), group.device(), tensors);
    RETURN_IF_ERROR(
        MoveChunks(ByteStream(std::move(tensors)), bytes, buffers, role, route, group, checksum));
  }
  const at::Tensor expected = checksum.sums().clone();
  group.Start(collective::Operation::Broadcast(expected, source));
  RETURN_IF_ERROR(group.Wait());
  if (!receives) return bytes;

  BeginActivity(v1::ACTIVITY_COPYING);
  if (!expected.equal(checksum.sums())) {
    return absl::DataLossError("the state was damaged on its way from a peer");
  }
  state.Load(received);
  return bytes;
}

}  // namespace lockstep::engine
