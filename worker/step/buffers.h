#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "worker/state/layout.h"
#include "worker/state/model.h"

namespace lockstep::engine {

// Keeps the tensors that a forward pass may write to the same on all trainers. These are a model's
// buffers, such as BatchNorm's statistics, and any other tensor that the layout names.
//
// Every micro-batch starts from the values that the step began with (Remember and Restore). The
// values that micro-batch 0 leaves then go to all trainers within the step's reduction (Pack and
// Unpack), so the result does not depend on who computed what.
//
// The methods work on the model's tensors(), so the caller must call Model::Refresh() after the
// user's code has run. Not thread-safe.
class Buffers {
 public:
  // `model` and `layout` must outlive this object.
  Buffers(Model& model, const Layout& layout, c10::Device device)
      : model_(model), layout_(layout), device_(device) {}

  // Remember() copies the present values aside, and Restore() puts them back.
  void Remember();
  void Restore();
  // Fails the job if any other parameter has been written to since Remember(), because nothing can
  // undo that write.
  void CheckOtherParameters() const;

  // Pack() returns the values' bytes as whole numbers in float32, two bytes to a number. Adding
  // zeros to such numbers changes no bit, so values of any type come through an all-reduce exactly.
  // Unpack() writes the result into the model.
  int64_t packed_size() const { return block_.defined() ? block_.numel() / 2 : 0; }
  at::Tensor Pack();
  void Unpack(const at::Tensor& packed);

 private:
  struct Entry {
    std::string name;
    // True for a buffer with persistent=False. Such a buffer may be a cache that each trainer sizes
    // for itself, so it is left alone while its type or shape differs from that of `packed`.
    bool may_be_cache = false;
    // The model's own tensor, which is undefined while the model has none of this name.
    at::Tensor tensor;
    // Remember() keeps the tensor's memory, which a pass may replace, and a copy of its values.
    at::Tensor memory;
    at::Tensor remembered;
    // These views into `block_` hold the values after a pass and, for a cache, whether those values
    // are valid.
    at::Tensor packed;
    at::Tensor is_packed;
  };

  // Changes when a parameter is written to, unless the write goes through `.data`.
  struct ParameterVersion {
    bool operator==(const ParameterVersion&) const = default;
    explicit ParameterVersion(const at::Tensor& parameter);

    const void* memory = nullptr;
    uint32_t version = 0;
  };

  void RebindEntries();
  bool FitsModel() const;
  void Rebuild();
  TensorSpec PackedSpec(const Entry& entry) const;

  Model& model_;
  const Layout& layout_;
  const c10::Device device_;
  int64_t model_revision_ = -1;
  int64_t layout_revision_ = -1;
  std::vector<Entry> entries_;
  // The names of the model's buffers that have no entry.
  std::vector<std::string> added_;
  // The bytes of every entry's `packed` and `is_packed`.
  at::Tensor block_;
  std::vector<std::pair<at::Tensor, ParameterVersion>> parameter_versions_;
};

}  // namespace lockstep::engine
