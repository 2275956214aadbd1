#include "worker/step/buffers.h"

#include <algorithm>
#include <map>
#include <set>

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <absl/strings/str_cat.h>
#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>

#include "worker/runtime/failure.h"
#include "worker/state/tensors.h"

namespace lockstep::engine {
namespace {

// This alignment is enough to view the block as any type.
constexpr int64_t kAlignment = 16;

int64_t BytesIn(const TensorSpec& spec) {
  return c10::multiply_integers(spec.sizes) * static_cast<int64_t>(c10::elementSize(spec.type));
}

bool SameSpec(const at::Tensor& one, const at::Tensor& other) {
  if (!one.defined() || !other.defined()) return one.defined() == other.defined();
  return one.sizes() == other.sizes() && one.scalar_type() == other.scalar_type();
}

bool SameMemory(const at::Tensor& one, const at::Tensor& other) {
  return SameSpec(one, other) && one.strides() == other.strides() && one.is_alias_of(other) &&
         one.storage_offset() == other.storage_offset();
}

// Batches copies by type, because a GPU copies a list in a few launches only if the whole list has
// one type.
class Copies {
 public:
  void Add(const at::Tensor& target, const at::Tensor& source) {
    if (target.numel() == 0) return;
    auto& [targets, sources] = by_type_[target.scalar_type()];
    targets.push_back(target);
    sources.push_back(source);
  }

  void Run() const {
    const c10::NoGradGuard no_grad;
    for (const auto& [type, lists] : by_type_) at::_foreach_copy_(lists.first, lists.second);
  }

 private:
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> by_type_;
};

}  // namespace

Buffers::ParameterVersion::ParameterVersion(const at::Tensor& parameter) {
  if (parameter.has_storage()) memory = parameter.storage().unsafeGetStorageImpl();
  const c10::VariableVersion& counter = parameter.unsafeGetTensorImpl()->version_counter();
  if (counter.enabled()) version = counter.current_version();
}

// Looks up each entry's tensor again, since a pass may have put another tensor under its name.
void Buffers::RebindEntries() {
  if (std::exchange(model_revision_, model_.revision()) == model_.revision()) return;
  const ModelTensors& tensors = model_.tensors();
  std::set<std::string_view> known;
  for (Entry& entry : entries_) {
    known.insert(entry.name);
    entry.tensor =
        FindTensor(entry.may_be_cache ? tensors.unsaved_buffers : tensors.buffers, entry.name);
    if (!entry.tensor.defined()) entry.tensor = FindTensor(tensors.parameters, entry.name);
  }
  added_.clear();
  for (const auto& [name, buffer] : tensors.buffers) {
    if (!known.contains(name)) added_.push_back(name);
  }
}

TensorSpec Buffers::PackedSpec(const Entry& entry) const {
  TensorSpec spec(entry.tensor);
  const auto write = layout_.writes().find(entry.name);
  if (write == layout_.writes().end()) return spec;
  return entry.may_be_cache || spec == write->second.before ? write->second.after : spec;
}

bool Buffers::FitsModel() const {
  return layout_revision_ == layout_.revision() && added_.empty() &&
         std::ranges::all_of(entries_, [](const Entry& entry) {
           return entry.may_be_cache || (SameSpec(entry.tensor, entry.remembered) &&
                                         SameSpec(entry.tensor, entry.packed));
         });
}

void Buffers::Rebuild() {
  layout_revision_ = layout_.revision();
  const ModelTensors& tensors = model_.tensors();
  std::set<std::string> names;
  for (const auto& [name, buffer] : tensors.buffers) names.insert(name);
  for (const auto& [name, write] : layout_.writes()) names.insert(name);
  entries_.clear();
  for (const std::string& name : names) {
    const auto write = layout_.writes().find(name);
    entries_.push_back(
        {.name = name, .may_be_cache = write != layout_.writes().end() && write->second.unsaved});
  }
  model_revision_ = -1;
  RebindEntries();
  std::erase_if(entries_, [&](const Entry& entry) { return PackedSpec(entry) == TensorSpec(); });

  int64_t size = 0;
  for (const Entry& entry : entries_) {
    size += RoundUp(BytesIn(PackedSpec(entry)) + (entry.may_be_cache ? 1 : 0), kAlignment);
  }
  block_ = entries_.empty() ? at::Tensor()
                            : at::zeros({size}, at::TensorOptions(device_).dtype(at::kByte));
  for (int64_t offset = 0; Entry& entry : entries_) {
    const TensorSpec spec = PackedSpec(entry);
    entry.packed = block_.narrow(0, offset, BytesIn(spec)).view(spec.type).view(spec.sizes);
    offset += BytesIn(spec);
    if (entry.may_be_cache) entry.is_packed = block_[offset++].view(at::kBool);
    offset = RoundUp(offset, kAlignment);
    const at::Tensor& like = entry.may_be_cache ? entry.packed : entry.tensor;
    if (like.defined()) entry.remembered = at::empty_like(like);
  }
}

void Buffers::Remember() {
  RebindEntries();
  if (!FitsModel()) Rebuild();
  Copies copies;
  for (Entry& entry : entries_) {
    if (!entry.tensor.defined() || !SameSpec(entry.tensor, entry.remembered)) {
      entry.memory.reset();
      continue;
    }
    if (!SameMemory(entry.tensor, entry.memory)) entry.memory = entry.tensor.variable_data();
    copies.Add(entry.remembered, entry.tensor);
  }
  copies.Run();
  parameter_versions_.clear();
  for (const auto& [name, parameter] : model_.tensors().parameters) {
    if (!layout_.writes().contains(name))
      parameter_versions_.emplace_back(parameter, ParameterVersion(parameter));
  }
}

void Buffers::Restore() {
  RebindEntries();
  Copies copies;
  bool replaced = !added_.empty();
  for (const std::string& name : added_) model_.SetBuffer(name, {});
  for (const Entry& entry : entries_) {
    if (entry.may_be_cache && !(entry.memory.defined() && SameSpec(entry.tensor, entry.memory))) {
      continue;
    }
    if (entry.tensor.defined() != entry.memory.defined()) {
      model_.SetBuffer(entry.name, entry.memory.defined() ? entry.memory.detach() : at::Tensor());
      replaced = true;
    } else if (entry.tensor.defined() && !SameMemory(entry.tensor, entry.memory)) {
      // The tensor's new memory may belong to another tensor, which must keep its values.
      entry.tensor.set_data(entry.memory);
    }
    if (entry.memory.defined()) copies.Add(entry.memory, entry.remembered);
  }
  copies.Run();
  if (replaced) model_.Refresh();
}

void Buffers::CheckOtherParameters() const {
  for (const auto& [parameter, version] : parameter_versions_) {
    if (ParameterVersion(parameter) == version) continue;
    FailJob(absl::StrCat(
        "a micro-batch has changed the parameter ", NameOf(model_.tensors().parameters, parameter),
        ", which the first did not; make that change in the step's body, or make it a buffer"));
  }
}

at::Tensor Buffers::Pack() {
  RebindEntries();
  const auto fail_job = [](const std::string& name, const TensorSpec& now,
                           const TensorSpec& expected) {
    FailJob(absl::StrCat("a forward pass has made the buffer ", name, " ", now.ToString(), ", not ",
                         expected.ToString(),
                         ", but only the first may change a shape or type; do that in the step's "
                         "body, or register a cache with persistent=False"));
  };
  for (const std::string& name : added_)
    fail_job(name, TensorSpec(FindTensor(model_.tensors().buffers, name)), {});
  if (entries_.empty()) return {};
  Copies copies;
  for (const Entry& entry : entries_) {
    const bool fits = SameSpec(entry.tensor, entry.packed);
    if (entry.may_be_cache) {
      entry.is_packed.fill_(fits);
    } else if (!fits) {
      fail_job(entry.name, TensorSpec(entry.tensor), TensorSpec(entry.packed));
    }
    if (fits) copies.Add(entry.packed, entry.tensor);
  }
  copies.Run();
  return block_.view(at::kShort).to(at::kFloat);
}

void Buffers::Unpack(const at::Tensor& packed) {
  if (entries_.empty()) return;
  RebindEntries();
  block_.view(at::kShort).copy_(packed);
  Copies copies;
  for (const Entry& entry : entries_) {
    const bool fits = SameSpec(entry.tensor, entry.packed);
    if (entry.may_be_cache) {
      if (fits)
        copies.Add(entry.tensor, at::where(entry.is_packed, entry.packed, entry.tensor.detach()));
    } else if (fits) {
      copies.Add(entry.tensor, entry.packed);
    } else if (entry.tensor.defined()) {
      entry.tensor.set_data(entry.packed.clone());
    } else {
      model_.SetBuffer(entry.name, entry.packed.clone());
    }
  }
  copies.Run();
}

}  // namespace lockstep::engine
