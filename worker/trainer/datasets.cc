#include "worker/trainer/datasets.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <absl/strings/str_join.h>

#include "common/status.h"
#include "worker/torch_types.h"
#include "worker/trainer/array.h"

namespace lockstep::trainer {
namespace {

// A read-only view that keeps the array's bytes alive.
at::Tensor AsTensor(const Array& array) {
  std::vector<int64_t> shape = array.shape;
  if (array.column_major) std::ranges::reverse(shape);
  const at::Tensor tensor = at::from_blob(
      const_cast<char*>(array.data.bytes.data()), shape,
      [owner = array.data.owner](void* /*data*/) {}, at::TensorOptions(TypeNamed(array.dtype)));
  if (!array.column_major) return tensor;
  std::vector<int64_t> reversed(shape.size());
  for (size_t i = 0; i < shape.size(); ++i) {
    reversed[i] = static_cast<int64_t>(shape.size() - 1 - i);
  }
  return tensor.permute(reversed);
}

std::string Describe(const Array& array) {
  return absl::StrCat(array.dtype, "[", absl::StrJoin(array.shape, ", "), "] with hash ",
                      array.data.Fingerprint());
}

// index_select has no kernels for the wider unsigned types, and would copy the whole of a
// column-major array first.
at::Tensor Select(const at::Tensor& array, const at::Tensor& rows) {
  const at::ScalarType type = array.scalar_type();
  const at::Tensor same_bits = type == at::kUInt16   ? array.view(at::kShort)
                               : type == at::kUInt32 ? array.view(at::kInt)
                               : type == at::kUInt64 ? array.view(at::kLong)
                                                     : array;
  return (array.is_contiguous() ? same_bits.index_select(0, rows)
                                : same_bits.index({rows}).contiguous())
      .view(type);
}

class LabelledData final : public Dataset {
 public:
  LabelledData(at::Tensor inputs, at::Tensor labels)
      : inputs_(std::move(inputs)), labels_(std::move(labels)) {}

  int64_t size() const override { return labels_.numel(); }

  Batch get(std::span<const int64_t> indices, std::span<const uint64_t> /*seeds*/) const override {
    const at::Tensor rows =
        at::from_blob(const_cast<int64_t*>(indices.data()), {std::ssize(indices)}, at::kLong);
    at::Tensor inputs = Select(inputs_, rows).to(at::kFloat);
    if (inputs_.scalar_type() == at::kByte) inputs.div_(255);
    return {inputs, Select(labels_, rows).to(at::kLong)};
  }

 private:
  const at::Tensor inputs_;
  const at::Tensor labels_;
};

// Sample i is the `context` bytes from i * context on. Its targets are the bytes that follow each.
class TextData final : public Dataset {
 public:
  TextData(Contents text, int64_t context) : text_(std::move(text)), context_(context) {}

  int64_t size() const override { return (std::ssize(text_.bytes) - 1) / context_; }

  Batch get(std::span<const int64_t> indices, std::span<const uint64_t> /*seeds*/) const override {
    const at::Tensor windows = at::empty({std::ssize(indices), context_ + 1}, at::kLong);
    auto* token = windows.data_ptr<int64_t>();
    for (const int64_t index : indices) {
      for (const char byte : text_.bytes.substr(index * context_, context_ + 1)) {
        *token++ = static_cast<uint8_t>(byte);
      }
    }
    return {windows.narrow(1, 0, context_).contiguous(),
            windows.narrow(1, 1, context_).contiguous()};
  }

 private:
  const Contents text_;
  const int64_t context_;
};

absl::StatusOr<at::Tensor> CheckLabels(const Array& targets, const std::string& path,
                                       int64_t classes) {
  const at::Tensor values = AsTensor(targets);
  if (values.numel() != targets.shape[0]) {
    return BadInput(path, " has the shape ", absl::StrJoin(targets.shape, "x"),
                    ", but must hold one class number per sample; check that inputs and targets "
                    "are not swapped");
  }
  const at::Tensor labels = values.flatten();
  // In parts, so that no trainer holds a copy of them all.
  for (int64_t index = 0; const at::Tensor& part : labels.split(1 << 16)) {
    const at::Tensor wide = part.to(at::kDouble).contiguous();
    for (const double label : std::span(wide.const_data_ptr<double>(), wide.numel())) {
      if (label < 0 || label >= static_cast<double>(classes) || label != std::floor(label)) {
        return BadInput(path, " gives sample ", index, " the label ", label,
                        ", but the model's classes are 0 to ", classes - 1,
                        "; correct the labels, or set model.classes");
      }
      ++index;
    }
  }
  return labels;
}

absl::StatusOr<Split> LoadLabelled(const v1::SplitSpec& spec, const std::string& key,
                                   int64_t classes) {
  const auto read = [&](const std::string& path, const char* field) -> absl::StatusOr<Array> {
    absl::StatusOr<Array> array = ReadArray(path);
    RETURN_IF_ERROR(WithContext(array.status(), key + field));
    return array;
  };
  ASSIGN_OR_RETURN(const Array inputs, read(spec.inputs(), ".inputs"));
  ASSIGN_OR_RETURN(const Array targets, read(spec.targets(), ".targets"));
  if (inputs.shape[0] != targets.shape[0]) {
    return BadInput(key, ": ", spec.inputs(), " has ", inputs.shape[0], " samples, but ",
                    spec.targets(), " has ", targets.shape[0],
                    " labels; give files that belong together");
  }
  const absl::StatusOr<at::Tensor> labels = CheckLabels(targets, spec.targets(), classes);
  RETURN_IF_ERROR(WithContext(labels.status(), key + ".targets"));
  return Split{
      .dataset = std::make_unique<LabelledData>(AsTensor(inputs), *labels),
      .sample_shape = {inputs.shape.begin() + 1, inputs.shape.end()},
      .facts = {{key + ".inputs", Describe(inputs)}, {key + ".targets", Describe(targets)}}};
}

absl::StatusOr<Split> LoadText(const v1::SplitSpec& spec, const std::string& key, int64_t context) {
  const absl::StatusOr<Contents> text = ReadContents(spec.text());
  RETURN_IF_ERROR(WithContext(text.status(), key + ".text"));
  if (std::ssize(text->bytes) <= context) {
    return BadInput(key, ".text: ", spec.text(), " has ", text->bytes.size(),
                    " bytes, but one sample takes ", context + 1,
                    "; give a longer text, or lower model.context");
  }
  return Split{.dataset = std::make_unique<TextData>(*text, context),
               .sample_shape = {context},
               .facts = {{key + ".text", absl::StrCat(text->bytes.size(), " bytes with hash ",
                                                      text->Fingerprint())}}};
}

}  // namespace

absl::StatusOr<Split> LoadSplit(const v1::SplitSpec& spec, const std::string& key,
                                const v1::ModelSpec& model) {
  return model.kind() == "gpt" ? LoadText(spec, key, model.context())
                               : LoadLabelled(spec, key, model.classes());
}

}  // namespace lockstep::trainer
