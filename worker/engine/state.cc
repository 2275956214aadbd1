#include "worker/engine/state.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include <ATen/ops/from_blob.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <c10/core/GradMode.h>

#include "common/hash.h"
#include "worker/engine/tensors.h"
#include "worker/torch_types.h"

namespace lockstep {

void copy_state(const StateDict& source, const StateDict& target) {
  const auto shapes = [](const StateDict& state) {
    Facts facts;
    for (const auto& [name, tensor] : state) facts[name] = c10::str(tensor.sizes());
    return facts;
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

// No registered part can have this name.
constexpr char kRequestPart[] = "-request";

// Memory that goes back to the kernel when it is dropped, as malloc's would not. Most of a
// snapshot's time would go into page faults, so it asks for huge pages.
std::shared_ptr<char> MapBlock(size_t bytes) {
  void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  TORCH_CHECK(block != MAP_FAILED, "there is no memory for a snapshot of ", bytes, " bytes");
  madvise(block, bytes, MADV_HUGEPAGE);
  madvise(block, bytes, MADV_DONTFORK);
  return {static_cast<char*>(block), [bytes](char* mapped) { munmap(mapped, bytes); }};
}

size_t BytesInSnapshot(const at::Tensor& tensor) {
  constexpr size_t kAlignment = 64;
  return ((tensor.numel() * tensor.element_size() / kAlignment) + 1) * kAlignment;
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
  Tensors tensors = Stored();
  tensors[kRequestPart] = request_.state_dict();
  return tensors;
}

State::Tensors State::Stored() const {
  Tensors tensors;
  for (const auto& [name, part] : parts_) tensors[name] = part->state_dict();
  if (tensors[kValuesPart].empty()) tensors.erase(kValuesPart);
  return tensors;
}

void State::Load(const Tensors& tensors) {
  const auto load = [&](const std::string& name, Stateful& part) {
    const auto found = tensors.find(name);
    part.load_state_dict(found == tensors.end() ? StateDict() : found->second);
  };
  for (const auto& [name, part] : parts_) load(name, *part);
  load(kRequestPart, request_);
}

Facts State::Describe() const {
  Facts facts;
  for (const auto& [name, part] : parts_) {
    if (name != kValuesPart) facts["state." + name] = "registered";
  }
  for (const auto& [name, tensor] : parts_.at(checkpoint::kModelPart)->state_dict()) {
    const checkpoint::TensorView view = DescribeTensor(name, tensor);
    facts["tensor " + name] = absl::StrCat(view.dtype, "[", absl::StrJoin(view.shape, ", "), "]");
  }
  return facts;
}

std::string State::Hash() const {
  Hasher hasher;
  for (const auto& [part, state] : Stored()) {
    for (const auto& [name, tensor] : state) {
      hasher.Add(name).Add(BytesOf(tensor.cpu().contiguous()));
    }
  }
  return hasher.Hex();
}

checkpoint::Snapshot State::TakeSnapshot() const {
  const c10::NoGradGuard no_grad;
  const Tensors tensors = Stored();
  size_t bytes = 1;
  for (const auto& [name, file] : request_.files()) bytes += BytesInSnapshot(file);
  for (const auto& [part, state] : tensors) {
    for (const auto& [name, tensor] : state) bytes += BytesInSnapshot(tensor);
  }
  const std::shared_ptr<char> block = MapBlock(bytes);
  auto copy = [next = block.get()](const at::Tensor& tensor) mutable {
    char* place = std::exchange(next, next + BytesInSnapshot(tensor));
    return BytesOf(at::from_blob(place, tensor.sizes(), tensor.scalar_type()).copy_(tensor));
  };

  checkpoint::Snapshot snapshot{.tags = request_.tags(), .owner = block};
  for (const auto& [name, file] : request_.files()) snapshot.extras[name] = copy(file);
  for (const auto& [part, state] : tensors) {
    std::vector<checkpoint::TensorView>& views = snapshot.parts[part];
    for (const auto& [name, tensor] : state) {
      views.push_back(DescribeTensor(name, tensor));
      views.back().bytes = copy(tensor);
    }
    // With the widest types first, every tensor is aligned in the file.
    std::ranges::stable_sort(views, std::greater(), [](const auto& view) {
      return c10::elementSize(TypeNamed(view.dtype));
    });
  }
  return snapshot;
}

}  // namespace engine
}  // namespace lockstep
