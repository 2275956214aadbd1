#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "worker/state/layout.h"
#include "worker/state/model.h"

namespace lockstep::engine {

// The tensors that a forward pass may write to: a model's buffers, such as BatchNorm's statistics,
// and whatever else the layout names. Every micro-batch starts from the step's values, and
// micro-batch 0's results go to all trainers.
//
// Each method works on the model's tensors(), which the caller keeps fresh.
class Buffers {
 public:
  // The first two must outlive this.
  Buffers(Model& model, const Layout& layout, c10::Device device)
      : model_(model), layout_(layout), device_(device) {}

  // Copies the present values aside, and back.
  void Remember();
  void Restore();
  // Refuses if any other parameter has been written to since Remember(), as nothing can undo that.
  void CheckOtherParameters() const;

  // The values' bytes as whole numbers in float32, two bytes to a number. Adding zeros to those
  // changes no bit, so they come through an all-reduce exactly, whatever their types.
  int64_t packed_size() const { return block_.defined() ? block_.numel() / 2 : 0; }
  at::Tensor Pack();
  void Unpack(const at::Tensor& packed);

 private:
  struct Entry {
    std::string name;
    // It is a buffer with persistent=False, and is left alone while it has another form than
    // `packed`.
    bool may_be_cache = false;
    // The model's. It is undefined while the model has none of that name.
    at::Tensor tensor;
    // At Remember(): its memory, which a pass may exchange for other, and a copy of the values.
    at::Tensor memory;
    at::Tensor remembered;
    // Views into the block: the values after a pass, and for a cache whether those count.
    at::Tensor packed;
    at::Tensor is_packed;
  };

  // What shows that a parameter was written to, unless that went through `.data`.
  struct Seal {
    bool operator==(const Seal&) const = default;
    explicit Seal(const at::Tensor& parameter);

    const void* memory = nullptr;
    uint32_t version = 0;
  };

  void FollowModel();
  bool FitsModel() const;
  void Rebuild();
  Form PackedForm(const Entry& entry) const;

  Model& model_;
  const Layout& layout_;
  const c10::Device device_;
  int64_t model_revision_ = -1;
  int64_t layout_revision_ = -1;
  std::vector<Entry> entries_;
  // The model's buffers that are none of the entries.
  std::vector<std::string> added_;
  at::Tensor block_;
  std::vector<std::pair<at::Tensor, Seal>> seals_;
};

}  // namespace lockstep::engine
