#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <any>
#include <array>
#include <map>
#include <memory>
#include <tuple>
#include <utility>
#include <variant>

#include <torch/csrc/utils/pybind.h>

#include "common/base/status.h"
#include "worker/data/source.h"
#include "worker/runtime/undo.h"
#include "worker/state/model.h"
#include "worker/step/forward.h"

// These classes implement the engine's interfaces over the Python objects that _native.pyi
// describes. The engine runs without the GIL, so each of these takes it for as long as it is in
// Python.
namespace lockstep::python {

namespace py = pybind11;

// A Python object that may be copied and dropped without the GIL.
class SharedObject {
 public:
  explicit SharedObject(py::object object)
      : object_(new py::object(std::move(object)), [](const py::object* last) {
          const py::gil_scoped_acquire gil;
          delete last;
        }) {}

  const py::object& operator*() const { return *object_; }

  template <typename Result, typename... Arguments>
  Result Call(const char* method, Arguments&&... arguments) const {
    const py::gil_scoped_acquire gil;
    py::object result = object_->attr(method)(std::forward<Arguments>(arguments)...);
    if constexpr (std::is_same_v<Result, SharedObject>) {
      return SharedObject(std::move(result));
    } else if constexpr (!std::is_void_v<Result>) {
      return result.cast<Result>();
    }
  }

 private:
  std::shared_ptr<const py::object> object_;
};

template <typename Base>
class WithState : public Base {
 public:
  explicit WithState(py::object object) : object_(std::move(object)) {}

  StateDict state_dict() const override { return object_.Call<StateDict>("state_dict"); }
  void load_state_dict(const StateDict& state) override {
    object_.Call<void>("load_state_dict", state);
  }

 protected:
  const SharedObject& object() const { return object_; }

 private:
  SharedObject object_;
};

using Part = WithState<Stateful>;

class Model final : public WithState<engine::Model> {
 public:
  using WithState::WithState;

  void Refresh() override {
    using Lists = std::array<engine::NamedTensors, 3>;
    if (auto lists = object().Call<std::optional<Lists>>("changed_tensors")) {
      auto& [parameters, buffers, unsaved_buffers] = *lists;
      SetTensors({std::move(parameters), std::move(buffers), std::move(unsaved_buffers)});
    }
  }
  void SetBuffer(const std::string& name, const at::Tensor& tensor) override {
    object().Call<void>("set_buffer", name,
                        tensor.defined() ? std::optional(tensor) : std::nullopt);
  }
  std::vector<std::string> names() const override {
    return object().Call<std::vector<std::string>>("names");
  }
  engine::Undo EnterEvalMode() override {
    return [undo = object().Call<SharedObject>("enter_eval_mode")] { undo.Call<void>("__call__"); };
  }
  bool compiles() const override { return object().Call<bool>("compiles"); }
  absl::StatusOr<StateDict> Unpickle(std::string_view file) const override {
    const py::gil_scoped_acquire gil;
    auto read = object().Call<std::variant<StateDict, std::string>>(
        "unpickle", py::memoryview::from_memory(file.empty() ? "" : file.data(), std::ssize(file)));
    if (const auto* error = std::get_if<std::string>(&read)) return BadInput(*error);
    return std::get<StateDict>(std::move(read));
  }
};

class BatchIterator final : public engine::BatchIterator {
 public:
  explicit BatchIterator(SharedObject batches) : batches_(std::move(batches)) {}

  engine::LoadedBatch Next() override {
    const py::gil_scoped_acquire gil;
    auto [batch, samples] = batches_.Call<std::pair<py::object, int64_t>>("__next__");
    return {SharedObject(std::move(batch)), samples};
  }
  void Prefetch() override { batches_.Call<void>("prefetch"); }

 private:
  SharedObject batches_;
};

class Source final : public engine::DataSource {
 public:
  explicit Source(py::object object)
      : size_(static_cast<int64_t>(py::len(object))), object_(std::move(object)) {}

  int64_t size() const override { return size_; }

  std::unique_ptr<engine::BatchIterator> Open(engine::BatchSampler sampler) override {
    const py::gil_scoped_acquire gil;
    const py::cpp_function next([sampler = std::move(sampler)]() -> py::object {
      const std::optional<engine::BatchIndices> batch = sampler();
      if (!batch) return py::none();
      return py::make_tuple(batch->indices, batch->seeds);
    });
    return std::make_unique<BatchIterator>(object_.Call<SharedObject>("open", next));
  }

 private:
  int64_t size_;
  SharedObject object_;
};

using Cursor = std::tuple<int64_t, int64_t, bool>;

class LaneReader final : public engine::LaneReader {
 public:
  explicit LaneReader(SharedObject feed) : feed_(std::move(feed)) {}

  engine::LoadedBatch Read(int64_t lane) override {
    const py::gil_scoped_acquire gil;
    auto [batch, samples, next] = feed_.Call<std::tuple<py::object, int64_t, Cursor>>("read", lane);
    return {SharedObject(std::move(batch)), samples,
            std::make_from_tuple<engine::LaneCursor>(next)};
  }
  void Prefetch() override { feed_.Call<void>("prefetch"); }

 private:
  SharedObject feed_;
};

class Stream final : public engine::StreamSource {
 public:
  explicit Stream(py::object object) : object_(std::move(object)) {}

  std::unique_ptr<engine::LaneReader> Open(
      int64_t epoch, const std::map<int64_t, engine::LaneCursor>& cursors) override {
    std::map<int64_t, Cursor> tuples;
    for (const auto& [lane, at] : cursors) tuples[lane] = {at.shard, at.sample, at.ended};
    return std::make_unique<LaneReader>(object_.Call<SharedObject>("open_lanes", epoch, tuples));
  }

 private:
  SharedObject object_;
};

// The function is given a batch as Python has loaded it, or a list of features.
inline engine::AnyLossFunction AsLoss(py::object function) {
  return [object = SharedObject(std::move(function))](const std::any& batch) {
    using Fields = std::tuple<at::Tensor, std::optional<double>, std::optional<at::Tensor>,
                              StateDict, StateDict, at::Tensor>;
    const auto* features = std::any_cast<engine::Features>(&batch);
    auto [value, weight, tensor_weight, metrics, predictions, objective] =
        features != nullptr
            ? object.Call<Fields>("__call__", *features)
            : object.Call<Fields>("__call__", *std::any_cast<const SharedObject&>(batch));
    return engine::LossResult{
        {std::move(value), weight, std::move(metrics), std::move(predictions)},
        std::move(tensor_weight).value_or(at::Tensor()),
        std::move(objective)};
  };
}

inline engine::Pass AsPass(const py::handle& pass) {
  engine::Pass adapted{.loss = AsLoss(pass.attr("loss")),
                       .scaled = pass.attr("scaled").cast<bool>(),
                       .name = pass.attr("name").cast<std::string>()};
  if (py::object features = pass.attr("features"); !features.is_none()) {
    adapted.features = [object = SharedObject(std::move(features))](const std::any& batch) {
      return object.Call<engine::Features>("__call__", *std::any_cast<const SharedObject&>(batch));
    };
  }
  if (py::object update = pass.attr("update"); !update.is_none()) {
    adapted.update = [object = SharedObject(std::move(update))] { object.Call<void>("__call__"); };
  }
  return adapted;
}

inline SampleOrder AsOrder(py::object function) {
  if (function.is_none()) return nullptr;
  return [object = SharedObject(std::move(function))](
             int64_t epoch, std::span<const int64_t> positions, uint64_t seed) {
    return object.Call<std::vector<int64_t>>("__call__", epoch, positions.front(), positions.size(),
                                             seed);
  };
}

}  // namespace lockstep::python
