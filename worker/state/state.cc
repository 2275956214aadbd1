#include "worker/state/state.h"

#include <algorithm>
#include <utility>

#include <ATen/ops/from_blob.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <c10/core/GradMode.h>

#include "common/job/fingerprint.h"
#include "worker/collective/streams.h"
#include "worker/state/model.h"
#include "worker/state/tensors.h"
#include "worker/state/ties.h"
#include "worker/torch_types.h"

namespace lockstep {

void copy_state(const StateDict& source, const StateDict& target) {
  const auto shapes = [](const StateDict& state) {
    JobFingerprint fingerprint;
    for (const auto& [name, tensor] : state) fingerprint[name] = c10::str(tensor.sizes());
    return fingerprint;
  };
  const std::string differences = DescribeDifferences(shapes(source), shapes(target));
  TORCH_CHECK(differences.empty(), "a state does not fit: ", differences);
  const c10::NoGradGuard no_grad;
  for (const auto& [name, tensor] : target) {
    const at::Tensor& value = source.at(name);
    const bool in_place =
        value.device() == tensor.device() && value.const_data_ptr() == tensor.const_data_ptr();
    if (!in_place) tensor.copy_(value);
  }
}

namespace engine {
namespace {

// No registered part can have these names.
constexpr char kRequestPart[] = "-request";
constexpr char kLayoutPart[] = "-layout";

// Checkpoints leave out larger unsaved buffers. Such a buffer has persistent=False precisely so
// that it does not fill every checkpoint.
constexpr size_t kUnsavedBufferBytes = 16 << 20;

bool IsImplicit(const std::string& part) {
  return part == kValuesPart || part == kUnsavedBuffersPart || part == kEarlierPassesPart;
}

bool SameState(const StateDict& one, const StateDict& other) {
  return std::ranges::equal(one, other, [](const auto& left, const auto& right) {
    return left.first == right.first && TensorSpec(left.second) == TensorSpec(right.second) &&
           SameBits(left.second.to(right.second.device()), right.second);
  });
}

void DropEmpty(State::Tensors& tensors) {
  std::erase_if(tensors,
                [](const auto& part) { return IsImplicit(part.first) && part.second.empty(); });
}

}  // namespace

State::Tensors ViewTensors(const checkpoint::Parts& parts) {
  State::Tensors tensors;
  for (const auto& [part, views] : parts) {
    StateDict& state = tensors[part];
    for (const checkpoint::TensorView& view : views) {
      state[view.name] =
          at::from_blob(const_cast<char*>(view.bytes.data()), view.shape, TypeNamed(view.dtype));
    }
  }
  return tensors;
}

State::Tensors State::Collect() const {
  AwaitSnapshot();
  Tensors tensors = PartTensors();
  tensors[kRequestPart] = request_.state_dict();
  tensors[kLayoutPart] = layout_.state_dict();
  return tensors;
}

State::Tensors State::PartTensors() const {
  Tensors tensors;
  for (const auto& [name, part] : parts_) tensors[name] = part->state_dict();
  return tensors;
}

void State::Load(const Tensors& tensors) {
  AwaitSnapshot();
  const auto load = [&](const std::string& name, Stateful& part) {
    const auto found = tensors.find(name);
    part.load_state_dict(found == tensors.end() ? StateDict() : found->second);
  };
  if (parts_.contains(kModelSettingsPart)) load(kModelSettingsPart, *parts_.at(kModelSettingsPart));
  load(checkpoint::kModelPart, *parts_.at(checkpoint::kModelPart));
  for (const auto& [name, part] : parts_) {
    if (name != kModelSettingsPart && name != checkpoint::kModelPart) load(name, *part);
  }
  load(kRequestPart, request_);
  load(kLayoutPart, layout_);
}

JobFingerprint State::Describe() const {
  JobFingerprint fingerprint;
  for (const auto& [name, part] : parts_) {
    if (!IsImplicit(name)) fingerprint["state." + name] = "registered";
  }
  for (const auto& [name, tensor] : parts_.at(checkpoint::kModelPart)->state_dict()) {
    const checkpoint::TensorView view = DescribeTensor(name, tensor);
    fingerprint["tensor " + name] =
        absl::StrCat(view.dtype, "[", absl::StrJoin(view.shape, ", "), "]");
  }
  return fingerprint;
}

StateDigest State::Digest(c10::Device device) const {
  Tensors tensors = PartTensors();
  tensors.erase(kUnsavedBuffersPart);
  if (tensors[kEarlierPassesPart].empty()) tensors.erase(kEarlierPassesPart);
  if (tensors.contains(kModelSettingsPart)) tensors[kModelSettingsPart].erase(kAttributesTensor);
  // Any part may hold, under this name, what rightly differs between trainers, such as timings.
  for (auto& [name, part] : tensors) part.erase("_uncompared");
  return {tensors, device};
}

void State::AwaitSnapshot() const {
  if (const auto copied = std::exchange(snapshot_copied_, nullptr)) {
    copied->block(collective::CurrentStream(copied->device()));
  }
}

Snapshot State::TakeSnapshot() const {
  const c10::NoGradGuard no_grad;
  Tensors tensors = PartTensors();
  std::erase_if(tensors[kUnsavedBuffersPart],
                [](const auto& named) { return named.second.nbytes() > kUnsavedBufferBytes; });
  DropEmpty(tensors);
  for (const std::string& tag : request_.tags()) {
    if (StateDict then = request_.ModelAt(tag); !SameState(then, tensors[checkpoint::kModelPart])) {
      tensors[checkpoint::TaggedModelPart(tag)] = std::move(then);
    }
  }
  std::vector<at::Tensor> all;
  for (const auto& [name, file] : request_.files()) all.push_back(file);
  for (const auto& [part, state] : tensors) {
    for (const auto& [name, tensor] : state) all.push_back(tensor);
  }
  AwaitSnapshot();
  SnapshotCopier copier(all);

  Snapshot snapshot;
  snapshot.tags = request_.tags();
  for (const auto& [name, part] : parts_) {
    if (const auto* model = dynamic_cast<const Model*>(part)) {
      snapshot.ties = FindTies(model->names(), tensors.at(name));
    }
  }
  for (const auto& [name, file] : request_.files()) snapshot.extras[name] = copier.Copy(file);
  for (const auto& [part, state] : tensors) {
    std::vector<checkpoint::TensorView>& views = snapshot.parts[part];
    for (const auto& [name, tensor] : state) {
      views.push_back(DescribeTensor(name, tensor));
      // A forward pass may change any other part, such as a model's buffers.
      views.back().bytes =
          part == kOptimizerPart ? copier.CopyOnSideStream(tensor) : copier.Copy(tensor);
    }
    // With the widest types first, every tensor is aligned in the file.
    std::ranges::stable_sort(views, std::greater(), [](const auto& view) {
      return c10::elementSize(TypeNamed(view.dtype));
    });
  }
  copier.Finish(snapshot);
  snapshot_copied_ = snapshot.copied;
  return snapshot;
}

}  // namespace engine
}  // namespace lockstep
