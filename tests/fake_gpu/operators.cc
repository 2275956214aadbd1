// The fake GPU's operators, which run the CPU's kernels on the same memory.

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "tests/fake_gpu/device.h"

namespace lockstep::test::fake_gpu {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor Empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, c10::GetAllocator(kDevice.type()), kKeys,
                                   c10::dtype_or_default(type), format);
}

at::Tensor EmptyStrided(at::IntArrayRef sizes, at::IntArrayRef strides,
                        std::optional<at::ScalarType> type,
                        std::optional<at::Layout> /*layout*/ = {},
                        std::optional<at::Device> /*device*/ = {},
                        std::optional<bool> /*pinned*/ = {}) {
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kDevice.type()), kKeys,
                                           c10::dtype_or_default(type));
}

at::Tensor SeenFromHost(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  // An operator may resize an empty output.
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  return at::from_blob(tensor.mutable_data_ptr(), tensor.sizes(), tensor.strides(),
                       tensor.scalar_type());
}

at::Tensor CopyFrom(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  if (!non_blocking && source.device() != target.device()) NoteHostWait();
  SeenFromHost(target).copy_(SeenFromHost(source));
  return target;
}

at::Scalar Item(const at::Tensor& tensor) {
  NoteHostWait();
  return SeenFromHost(tensor).item();
}

at::Tensor OnDevice(const at::Tensor& made) {
  return CopyFrom(made, EmptyStrided(made.sizes(), made.strides(), made.scalar_type()), true);
}

void RunOnHost(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto operand = [&](const at::Tensor& tensor) {
    TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || tensor.dim() == 0, schema.name(),
                " got tensors on two devices");
    return SeenFromHost(tensor);
  };
  // Pairs each tensor that the CPU's operator gets with the device's tensor that it stands for.
  std::vector<std::pair<at::Tensor, at::Tensor>> operands;
  for (c10::IValue& argument : std::span(*stack).last(schema.arguments().size())) {
    if (argument.isTensor()) {
      argument = operands.emplace_back(operand(argument.toTensor()), argument.toTensor()).first;
    } else if (argument.isTensorList()) {
      std::vector<at::Tensor> tensors = argument.toTensorVector();
      std::ranges::transform(tensors, tensors.begin(), operand);
      argument = tensors;
    } else if (argument.isDevice()) {
      argument = c10::Device(c10::kCPU);
    }
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (c10::IValue& result : std::span(*stack).last(schema.returns().size())) {
    if (result.isBool()) NoteHostWait();
    if (!result.isTensor() || !result.toTensor().defined()) continue;
    const at::Tensor made = result.toTensor();
    const auto same =
        std::ranges::find_if(operands, [&](const auto& pair) { return pair.first.is_same(made); });
    if (same != operands.end() && same->second.sizes() != made.sizes()) {
      c10::TensorImpl& output = *same->second.unsafeGetTensorImpl();
      output.set_storage_keep_dtype(OnDevice(made).storage());
      output.set_sizes_and_strides(made.sizes(), made.strides());
    }
    result = same != operands.end() ? same->second : OnDevice(made);
  }
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("_copy_from", CopyFrom);
  library.impl("_local_scalar_dense", Item);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("_has_compatible_shallow_copy_type",
               [](const at::Tensor& /*self*/, const at::Tensor& /*from*/) { return true; });
  library.impl("record_stream", [](at::Tensor& /*tensor*/, c10::Stream /*stream*/) {});
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<RunOnHost>());
}

}  // namespace
}  // namespace lockstep::test::fake_gpu
