#include "worker/step/forward_writes.h"

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <absl/cleanup/cleanup.h>
#include <c10/core/GradMode.h>

#include "worker/runtime/failure.h"
#include "worker/state/tensors.h"
#include "worker/step/buffers.h"

namespace lockstep::engine {
namespace {

// Finds out which of a model's parameters and unsaved buffers one micro-batch writes to.
//
// It watches operators, version counters and values, because no one sign is enough. A write through
// `.data` changes no version counter, a teacher that still equals its student changes no value, and
// a compiled kernel calls no operator.
class WriteWatch {
 public:
  // `model` must outlive the watch. Unsaved buffers on another device are left out.
  WriteWatch(Model& model, c10::Device device);

  // Runs the loss function.
  void Forward(absl::FunctionRef<void()> forward);

  // Call this after the backward pass. Returns the values that were written, and puts the old ones
  // back. Fails the job if a parameter was updated from the micro-batch's own gradient.
  StateDict UndoWrites();

  // Is called for each operator within Forward() that may write to `argument`.
  void OnWrite(const at::Tensor& argument);
  bool Watches(const at::Tensor& argument) const;

 private:
  struct Watched {
    at::Tensor tensor;
    // The tensor's original memory, which a pass may replace.
    at::Tensor memory;
    at::Tensor copy;
    int64_t version = 0;
    bool written_in_forward = false;
    bool had_gradient = false;
  };

  at::Tensor Current(const std::string& name) const;

  Model& model_;
  std::map<std::string, Watched> watched_;
  std::multimap<const void*, Watched*> by_storage_;
};

// libtorch's callbacks are plain functions, so they find the watch through this variable.
thread_local WriteWatch* active_watch = nullptr;

const void* StorageOf(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl()
                                                  : nullptr;
}

int64_t VersionOf(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

std::unique_ptr<at::ObserverContext> OnOperator(const at::RecordFunction& call) {
  if (active_watch == nullptr) return nullptr;
  const c10::ArrayRef<const c10::IValue> inputs = call.inputs();
  for (size_t index = 0; index < inputs.size(); ++index) {
    const c10::IValue& input = inputs[index];
    std::vector<at::Tensor> tensors;
    if (input.isTensor()) tensors = {input.toTensor()};
    if (input.isTensorList()) tensors = input.toTensorVector();
    for (const at::Tensor& tensor : tensors) {
      if (!active_watch->Watches(tensor)) continue;
      const std::optional<c10::FunctionSchema> schema = call.operator_schema();
      if (!schema || index >= schema->arguments().size()) continue;
      const c10::AliasInfo* alias = schema->arguments()[index].alias_info();
      if (alias != nullptr && alias->isWrite()) active_watch->OnWrite(tensor);
    }
  }
  return nullptr;
}

WriteWatch::WriteWatch(Model& model, c10::Device device) : model_(model) {
  const c10::NoGradGuard no_grad;
  for (const NamedTensors* list : {&model.tensors().parameters, &model.tensors().unsaved_buffers}) {
    for (const auto& [name, tensor] : *list) {
      if (tensor.device() != device || StorageOf(tensor) == nullptr) continue;
      if (tensor.requires_grad()) tensor.mutable_grad().reset();
      Watched& watched =
          watched_[name] = {.tensor = tensor,
                            .memory = tensor.variable_data(),
                            .copy = tensor.to(c10::kCPU, /*non_blocking=*/false, /*copy=*/true),
                            .version = VersionOf(tensor)};
      by_storage_.emplace(StorageOf(tensor), &watched);
    }
  }
}

bool WriteWatch::Watches(const at::Tensor& argument) const {
  return by_storage_.contains(StorageOf(argument));
}

void WriteWatch::OnWrite(const at::Tensor& argument) {
  for (auto [next, end] = by_storage_.equal_range(StorageOf(argument)); next != end; ++next) {
    Watched& watched = *next->second;
    watched.written_in_forward = true;
    if (watched.tensor.is_leaf() && watched.tensor.grad().defined()) watched.had_gradient = true;
  }
}

at::Tensor WriteWatch::Current(const std::string& name) const {
  const at::Tensor parameter = FindTensor(model_.tensors().parameters, name);
  return parameter.defined() ? parameter : FindTensor(model_.tensors().unsaved_buffers, name);
}

void WriteWatch::Forward(absl::FunctionRef<void()> forward) {
  {
    active_watch = this;
    const at::CallbackHandle handle =
        at::addThreadLocalCallback(at::RecordFunctionCallback(OnOperator)
                                       .needsInputs(true)
                                       .scopes({at::RecordScope::FUNCTION}));
    const absl::Cleanup stop = [handle] {
      at::removeCallback(handle);
      active_watch = nullptr;
    };
    forward();
  }
  model_.Refresh();
  for (auto& [name, watched] : watched_) {
    if (StorageOf(Current(name)) != StorageOf(watched.memory) ||
        VersionOf(watched.tensor) != watched.version) {
      watched.written_in_forward = true;
    }
  }
}

StateDict WriteWatch::UndoWrites() {
  const c10::NoGradGuard no_grad;
  model_.Refresh();
  StateDict written;
  for (const auto& [name, watched] : watched_) {
    const at::Tensor tensor = Current(name);
    if (TensorSpec(tensor) != TensorSpec(watched.copy)) {
      if (!FindTensor(model_.tensors().parameters, name).defined()) continue;  // It is a cache.
      FailJob("the forward pass changes the shape or type of the parameter " + name +
              "; run one before the Run, or make that change in a step's body");
    }
    const at::Tensor old = watched.copy.to(tensor.device());
    if (!watched.written_in_forward && SameBits(tensor, old)) continue;
    if (watched.had_gradient || (!watched.written_in_forward && tensor.requires_grad())) {
      FailJob("the loss function or a gradient's hook updates the parameter " + name +
              ", but only the step's body has the whole gradient; call the optimizer there");
    }
    written[name] = tensor.clone();
    if (StorageOf(tensor) != StorageOf(watched.memory)) tensor.set_data(watched.memory);
    if (!SameBits(tensor, old)) tensor.copy_(old);
  }
  return written;
}

}  // namespace

Layout::Writes LearnWrites(Model& model, c10::Device device, bool untrained, Trial pass) {
  const Layout no_writes;
  Buffers buffers(model, no_writes, device);
  Layout::Writes writes;
  const auto watch_pass = [&] {
    std::map<std::string, TensorSpec> specs;
    for (const auto& [name, buffer] : model.tensors().buffers) specs[name] = TensorSpec(buffer);
    buffers.Remember();
    WriteWatch watch(model, device);
    pass([&](absl::FunctionRef<void()> forward) { watch.Forward(forward); });
    StateDict written = watch.UndoWrites();
    for (const auto& [name, buffer] : model.tensors().buffers) {
      if (TensorSpec(buffer) != specs[name]) writes[name] = {specs[name], TensorSpec(buffer)};
    }
    buffers.Restore();
    return written;
  };
  const StateDict first = watch_pass();
  if (first.empty()) return writes;

  const StateDict second = watch_pass();
  const c10::NoGradGuard no_grad;
  for (const auto& [name, values] : second) {
    const bool unsaved = FindTensor(model.tensors().unsaved_buffers, name).defined();
    writes[name] = {TensorSpec(values), TensorSpec(values), unsaved};
  }
  for (const auto& [name, values] : first) {
    if (second.contains(name)) continue;
    at::Tensor tensor = FindTensor(model.tensors().unsaved_buffers, name);
    if (!tensor.defined() && untrained) tensor = FindTensor(model.tensors().parameters, name);
    if (TensorSpec(tensor) == TensorSpec(values)) tensor.copy_(values);
  }
  return writes;
}

}  // namespace lockstep::engine
