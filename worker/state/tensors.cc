#include "worker/state/tensors.h"

#include <algorithm>
#include <optional>
#include <vector>

#include <ATen/ops/empty.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "common/base/status.h"
#include "worker/replica/byte_stream.h"
#include "worker/runtime/failure.h"
#include "worker/torch_types.h"

namespace lockstep::engine {
namespace {

at::Tensor Filled(at::Tensor tensor, std::string_view bytes) {
  std::ranges::copy(bytes, static_cast<char*>(tensor.mutable_data_ptr()));
  return tensor;
}

}  // namespace

TensorSpec::TensorSpec(const at::Tensor& tensor) {
  if (!tensor.defined()) return;
  type = tensor.scalar_type();
  sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
}

std::string TensorSpec::ToString() const {
  if (type == at::ScalarType::Undefined) return "None";
  return absl::StrCat(NameOfType(type).value_or(c10::toString(type)), "[",
                      absl::StrJoin(sizes, ", "), "]");
}

bool SameBits(const at::Tensor& one, const at::Tensor& other) {
  const auto bytes = [](const at::Tensor& tensor) {
    return AsBytes(tensor.detach().resolve_conj().resolve_neg().contiguous());
  };
  return bytes(one).equal(bytes(other));
}

at::Tensor CopyOfBytes(std::string_view bytes) {
  return Filled(at::empty({std::ssize(bytes)}, at::kByte), bytes);
}

checkpoint::TensorView DescribeTensor(const std::string& name, const at::Tensor& tensor) {
  const std::optional<std::string_view> type = NameOfType(tensor.scalar_type());
  if (!type || tensor.layout() != at::kStrided) {
    FailJob(absl::StrCat("the tensor '", name, "' is a ", tensor.toString(),
                         ", which a checkpoint cannot hold"));
  }
  return {.name = name, .dtype = std::string(*type), .shape = tensor.sizes().vec()};
}

std::string EncodeTensors(const StateDict& tensors) {
  std::vector<checkpoint::TensorView> views;
  for (const auto& [name, tensor] : tensors) views.push_back(DescribeTensor(name, tensor));
  std::string file = checkpoint::EncodeHeader(views);
  for (const auto& [name, tensor] : tensors) file += BytesOf(tensor.cpu().contiguous());
  return file;
}

absl::StatusOr<StateDict> DecodeTensors(std::string_view file) {
  ASSIGN_OR_RETURN(const auto views, checkpoint::DecodeFile(file));
  StateDict tensors;
  for (const checkpoint::TensorView& view : views) {
    tensors[view.name] = Filled(at::empty(view.shape, TypeNamed(view.dtype)), view.bytes);
  }
  return tensors;
}

}  // namespace lockstep::engine
