#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

#include "lockstep/stateful.h"
#include "worker/runtime/undo.h"

// The engine's view of the user's model.
namespace lockstep::engine {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// Returns the tensor called `name` in a list that is sorted by name, or an undefined tensor.
at::Tensor FindTensor(const NamedTensors& sorted, const std::string& name);

// Returns the name of `tensor` in `list`, or an empty string.
std::string NameOf(const NamedTensors& list, const at::Tensor& tensor);

// Fails the job if a tensor of the model is not on the trainer's device.
void RequireOnDevice(const std::string& name, const at::Tensor& tensor, c10::Device device);

struct ModelTensors {
  // This includes frozen parameters.
  NamedTensors parameters;
  // These buffers are in the state_dict.
  NamedTensors buffers;
  // These buffers were registered with persistent=False.
  NamedTensors unsaved_buffers;
};

// Everything that the engine needs from a model, whether it is written in C++ or in Python. Its
// state_dict holds the parameters and buffers under the names that PyTorch gives them. Not
// thread-safe.
class Model : public Stateful {
 public:
  // Updates tensors(). The user's code may add, replace and rename tensors, so call this after any
  // of it has run.
  virtual void Refresh() = 0;
  // Each list is sorted by name, since the order of registration can differ between processes. A
  // shared parameter comes once, under its first name.
  const ModelTensors& tensors() const { return tensors_; }
  // Returns a number that changes whenever tensors() does.
  int64_t revision() const { return revision_; }

  // Returns the keys of the state_dict, in the order of their registration.
  virtual std::vector<std::string> names() const = 0;

  // Adds a buffer or, given an undefined tensor, removes one that a forward pass has added.
  virtual void SetBuffer(const std::string& name, const at::Tensor& tensor) = 0;
  [[nodiscard]] virtual Undo EnterEvalMode() = 0;
  // Returns whether the model uses torch.compile, which makes its first pass in each mode slow.
  virtual bool compiles() const = 0;
  // Returns the state_dict in a file of torch.save, as far as the model's language can read it
  // without running code from the file.
  virtual absl::StatusOr<StateDict> Unpickle(std::string_view file) const = 0;

 protected:
  // Sets tensors(). The lists may be in any order.
  void SetTensors(ModelTensors tensors);

 private:
  ModelTensors tensors_;
  int64_t revision_ = 0;
};

// Presents a model's buffers with persistent=False as a part of the state. Some of them are caches
// that each trainer sizes for itself, so a buffer that is loaded from one of another shape takes
// only its type. The model must outlive this object.
class UnsavedBuffers final : public Stateful {
 public:
  explicit UnsavedBuffers(Model& model) : model_(model) {}

  StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;

 private:
  Model& model_;
};

}  // namespace lockstep::engine
