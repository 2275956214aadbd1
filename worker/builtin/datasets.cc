#include "worker/builtin/datasets.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <utility>

#include <ATen/ops/from_blob.h>
#include <absl/functional/function_ref.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include "common/base/status.h"
#include "worker/builtin/array.h"
#include "worker/builtin/models.h"
#include "worker/torch_types.h"

namespace lockstep::builtin {
namespace {

// Probabilities that were stored as float16 miss a sum of 1 by less than this.
constexpr double kProbabilityTolerance = 0.01;
// Only this much of a file is searched for things that merit just a warning, because every
// trainer's start waits for the search.
constexpr int64_t kInspectedBytes = 64 << 20;

// Returns a read-only view that keeps the array's bytes alive.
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

// Returns the given rows. A plain index_select has no kernels for the wider unsigned types, and
// would copy the whole of a column-major array first.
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

using Row = std::span<const double>;

// Returns the number of the first row for which `wanted` holds. It converts a few rows at a time,
// so that no trainer holds a copy of them all.
std::optional<int64_t> FindRow(const at::Tensor& array, absl::FunctionRef<bool(Row)> wanted) {
  const int64_t width = array.numel() / array.size(0);
  const int64_t rows_at_once = std::max<int64_t>(1, (1 << 16) / width);
  for (int64_t first = 0; first < array.size(0); first += rows_at_once) {
    const at::Tensor part =
        array.slice(0, first, first + rows_at_once).to(at::kDouble).contiguous();
    const auto* values = part.const_data_ptr<double>();
    for (int64_t row = first, end = first + part.size(0); row < end; ++row, values += width) {
      if (wanted(Row(values, width))) return row;
    }
  }
  return std::nullopt;
}

bool IsIdBelow(double value, int64_t limit) {
  return value >= 0 && value < static_cast<double>(limit) && value == std::floor(value);
}

struct Labels {
  enum class Kind : uint8_t { kNumbers, kOneHot, kProbabilities };

  at::Tensor values;
  Kind kind = Kind::kNumbers;
};

class LabelledData final : public Dataset {
 public:
  LabelledData(at::Tensor inputs, Labels labels)
      : inputs_(std::move(inputs)), labels_(std::move(labels)) {}

  int64_t size() const override { return inputs_.size(0); }

  Batch get(std::span<const int64_t> indices, std::span<const uint64_t> /*seeds*/) const override {
    const at::Tensor rows =
        at::from_blob(const_cast<int64_t*>(indices.data()), {std::ssize(indices)}, at::kLong);
    at::Tensor inputs = Select(inputs_, rows).to(at::kFloat);
    if (inputs_.scalar_type() == at::kByte) inputs.div_(255);
    const at::Tensor labels =
        Select(labels_.values, rows)
            .to(labels_.kind == Labels::Kind::kNumbers ? at::kLong : at::kFloat);
    return {inputs, labels_.kind == Labels::Kind::kOneHot ? labels.argmax(1) : labels};
  }

 private:
  const at::Tensor inputs_;
  const Labels labels_;
};

// Sample i is the `context` tokens from i * context on. Each token's target is the token after it.
class TextData final : public Dataset {
 public:
  TextData(const at::Tensor& tokens, int64_t context)
      : windows_(tokens.unfold(0, context + 1, context)), context_(context) {}

  int64_t size() const override { return windows_.size(0); }

  Batch get(std::span<const int64_t> indices, std::span<const uint64_t> /*seeds*/) const override {
    const at::Tensor rows =
        at::from_blob(const_cast<int64_t*>(indices.data()), {std::ssize(indices)}, at::kLong);
    const at::Tensor windows = Select(windows_, rows).to(at::kLong);
    return {windows.narrow(1, 0, context_).contiguous(),
            windows.narrow(1, 1, context_).contiguous()};
  }

 private:
  const at::Tensor windows_;
  const int64_t context_;
};

absl::StatusOr<Labels> CheckProbabilities(const at::Tensor& rows, const std::string& path,
                                          int64_t classes) {
  bool one_hot = true;
  const std::optional<int64_t> bad = FindRow(rows, [&](Row row) {
    double sum = 0;
    for (const double value : row) {
      if (std::isnan(value) || value < 0) return true;
      one_hot = one_hot && (value == 0 || value == 1);
      sum += value;
    }
    return std::abs(sum - 1) > kProbabilityTolerance;
  });
  if (bad) {
    return BadInput(path, " has ", rows.size(1), " columns, and those of sample ", *bad,
                    " are not probabilities that add up to 1; give one class number per sample, "
                    "one-hot rows or probabilities");
  }
  if (one_hot ? rows.size(1) > classes : rows.size(1) != classes) {
    return BadInput(path, " has columns for ", rows.size(1), " classes, but the model has ",
                    classes, "; set model.classes");
  }
  return Labels{rows, one_hot ? Labels::Kind::kOneHot : Labels::Kind::kProbabilities};
}

absl::StatusOr<Labels> CheckLabels(const Array& targets, const std::string& path, int64_t classes) {
  const at::Tensor values = AsTensor(targets);
  if (values.numel() != targets.shape[0]) {
    if (values.dim() == 2) return CheckProbabilities(values, path, classes);
    return BadInput(path, " has the shape ", absl::StrJoin(targets.shape, "x"),
                    ", but must hold one class number per sample; check that inputs and targets "
                    "are not swapped");
  }
  const at::Tensor labels = values.flatten();
  double label = 0;
  const auto is_bad = [&](Row row) {
    label = row[0];
    return !IsIdBelow(label, classes);
  };
  if (const std::optional<int64_t> bad = FindRow(labels, is_bad)) {
    return BadInput(path, " gives sample ", *bad, " the label ", label,
                    ", but the model's classes are 0 to ", classes - 1,
                    "; correct the labels, or set model.classes");
  }
  return Labels{labels};
}

absl::StatusOr<bool> HasChannelsLast(const Array& inputs, const std::string& path,
                                     const v1::JobSpec& job) {
  if (job.model().kind() != "cnn" || inputs.shape.size() != 4) return false;
  if (job.data().has_channels_last()) return job.data().channels_last();
  const std::span<const int64_t> sample = std::span(inputs.shape).subspan(1);
  if (sample[2] >= std::min(sample[0], sample[1])) return false;
  // Grey, RGB and RGBA images have no more channels than this.
  constexpr int64_t kUsualChannels = 4;
  if (sample[2] <= kUsualChannels && sample[0] > kUsualChannels) return true;
  return BadInput(path, " has samples of ", absl::StrJoin(sample, "x"),
                  ", whose channels may be first or last; set data.channels_last to true or false");
}

std::optional<int64_t> FindNonFiniteSample(const at::Tensor& inputs) {
  if (!inputs.is_floating_point()) return std::nullopt;
  const int64_t sample_bytes = inputs.numel() / inputs.size(0) * inputs.element_size();
  return FindRow(inputs.slice(0, 0, 1 + (kInspectedBytes / sample_bytes)), [](Row row) {
    return !std::ranges::all_of(row, [](double value) { return std::isfinite(value); });
  });
}

absl::StatusOr<Split> LoadLabelled(const v1::SplitSpec& spec, const std::string& key,
                                   const v1::JobSpec& job) {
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
  const absl::StatusOr<Labels> labels = CheckLabels(targets, spec.targets(), job.model().classes());
  RETURN_IF_ERROR(WithContext(labels.status(), key + ".targets"));
  const absl::StatusOr<bool> channels_last = HasChannelsLast(inputs, spec.inputs(), job);
  RETURN_IF_ERROR(WithContext(channels_last.status(), key + ".inputs"));
  const at::Tensor samples =
      *channels_last ? AsTensor(inputs).permute({0, 3, 1, 2}) : AsTensor(inputs);
  Split split{
      .dataset = std::make_unique<LabelledData>(samples, *labels),
      .sample_shape = samples.sizes().slice(1).vec(),
      .fingerprint = {
          {key + ".inputs", Describe(inputs) + (*channels_last ? " and data.channels_last" : "")},
          {key + ".targets", Describe(targets)}}};
  if (const std::optional<int64_t> bad = FindNonFiniteSample(samples)) {
    split.warnings.push_back(
        absl::StrCat(key, ".inputs: sample ", *bad, " of ", spec.inputs(),
                     " holds a NaN or an infinity, so no loss with it is finite"));
  }
  return split;
}

absl::Status CheckTokens(const at::Tensor& tokens, const std::string& path, int64_t vocab_size) {
  if (tokens.scalar_type() == at::kByte && vocab_size >= kByteValues) return absl::OkStatus();
  double largest = 0;
  const std::optional<int64_t> bad = FindRow(tokens, [&](Row row) {
    largest = std::max(largest, row[0]);
    return !IsIdBelow(row[0], INT32_MAX);
  });
  if (bad) {
    return BadInput(path, " has ", tokens[*bad].to(at::kDouble).item<double>(), " as its token ",
                    *bad, "; give ids from 0 up");
  }
  if (IsIdBelow(largest, vocab_size)) return absl::OkStatus();
  return BadInput(path, " has token ids up to ", static_cast<int64_t>(largest),
                  ", but the model's are 0 to ", vocab_size - 1, "; set model.vocab_size");
}

absl::StatusOr<Split> LoadText(const std::string& path, const std::string& key,
                               const v1::ModelSpec& model) {
  ASSIGN_OR_RETURN(const Contents file, ReadContents(path));
  Split split{.sample_shape = {model.context()}};
  Array array{.dtype = "U8", .shape = {std::ssize(file.bytes)}, .data = file};
  if (IsNpy(file)) {
    ASSIGN_OR_RETURN(array, ToArray(file, path));
    split.fingerprint[key] = Describe(array);
  } else {
    split.fingerprint[key] =
        absl::StrCat(file.bytes.size(), " bytes with hash ", file.Fingerprint());
    // A file of raw ids does not say how wide they are. Text in UTF-8 has no zero bytes.
    if (absl::StrContains(file.bytes.substr(0, kInspectedBytes), '\0')) {
      const std::string warning =
          absl::StrCat(path,
                       " is not UTF-8 text, and its single bytes would be the tokens; if it holds "
                       "token ids, convert it with numpy.fromfile and numpy.save");
      if (VocabSize(model) > kByteValues) return BadInput(warning);
      split.warnings.push_back(absl::StrCat(key, ": ", warning));
    }
  }
  const at::Tensor tokens = AsTensor(array).flatten();
  if (tokens.numel() <= model.context()) {
    return BadInput(path, " has ", tokens.numel(), IsNpy(file) ? " tokens" : " bytes",
                    ", but one sample takes ", model.context() + 1,
                    "; give a longer text, or lower model.context");
  }
  RETURN_IF_ERROR(CheckTokens(tokens, path, VocabSize(model)));
  split.dataset = std::make_unique<TextData>(tokens, model.context());
  return split;
}

}  // namespace

absl::StatusOr<Split> LoadSplit(const v1::SplitSpec& spec, const std::string& key,
                                const v1::JobSpec& job) {
  if (job.model().kind() != "gpt") return LoadLabelled(spec, key, job);
  absl::StatusOr<Split> split = LoadText(spec.text(), key + ".text", job.model());
  RETURN_IF_ERROR(WithContext(split.status(), key + ".text"));
  return split;
}

}  // namespace lockstep::builtin
