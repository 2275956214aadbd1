#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/stateful.h"
#include "worker/runtime/runtime.h"

namespace lockstep::engine {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// The tensor of that name in a list that is sorted by name. It is undefined if there is none.
at::Tensor FindTensor(const NamedTensors& sorted, const std::string& name);

// It is empty if the list does not have the tensor.
std::string NameOf(const NamedTensors& list, const at::Tensor& tensor);

// Refuses a tensor of the model that is on another device than the trainer's.
void RequireOnDevice(const std::string& name, const at::Tensor& tensor, c10::Device device);

struct ModelTensors {
  // Frozen ones too.
  NamedTensors parameters;
  // Those in the state_dict.
  NamedTensors buffers;
  // Those that were registered with persistent=False.
  NamedTensors unsaved_buffers;
};

// All that the engine asks of a model, in whichever language. Its state_dict holds the parameters
// and buffers under the names that PyTorch gives them.
class Model : public Stateful {
 public:
  // The user's code may add, replace and rename tensors, so call this after any has run.
  virtual void Refresh() = 0;
  // Each list is sorted by name, since the order of registration can differ between processes. A
  // shared parameter comes once, under its first name.
  const ModelTensors& tensors() const { return tensors_; }
  // Changes whenever tensors() does.
  int64_t revision() const { return revision_; }

  // The keys of the state_dict, in the order of their registration.
  virtual std::vector<std::string> names() const = 0;

  // Adds a buffer, or with an undefined tensor takes away one that a forward pass has added.
  virtual void SetBuffer(const std::string& name, const at::Tensor& tensor) = 0;
  [[nodiscard]] virtual Undo EnterEvalMode() = 0;
  // Whether its first pass in each mode is slow.
  virtual bool compiles() const = 0;

 protected:
  // Takes the lists in any order.
  void SetTensors(ModelTensors tensors);

 private:
  ModelTensors tensors_;
  int64_t revision_ = 0;
};

// A model's buffers with persistent=False, as a part of the state. Some are caches that each
// trainer sizes for itself, so one of another shape takes only the type.
class UnsavedBuffers final : public Stateful {
 public:
  explicit UnsavedBuffers(Model& model) : model_(model) {}

  StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;

 private:
  Model& model_;
};

}  // namespace lockstep::engine
