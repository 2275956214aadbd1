#include "worker/runtime/kernel_settings.h"

#include <cstdlib>

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <absl/strings/str_cat.h>
#include <torch/version.h>

#include "common/base/text.h"
#include "common/job/fingerprint.h"
#include "common/os/gpu_driver.h"
#include "worker/collective/cuda.h"
#include "worker/runtime/failure.h"

namespace lockstep::engine {
namespace {

// Returns text such as "matmul tf32, conv tf32, rnn ieee".
std::string Float32Precisions(at::Float32Backend backend) {
  const auto of = [&](at::Float32Op operation) {
    const at::Float32Precision precision = at::globalContext().float32Precision(backend, operation);
    return at::precision2str(precision == at::Float32Precision::NONE ? at::Float32Precision::IEEE
                                                                     : precision);
  };
  return absl::StrCat("matmul ", of(at::Float32Op::MATMUL), ", conv ", of(at::Float32Op::CONV),
                      ", rnn ", of(at::Float32Op::RNN));
}

std::string ValueOrUnset(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "unset" : ValidUtf8(value);
}

JobFingerprint GpuSettings(const GpuModel& model) {
  const at::Context& context = at::globalContext();
  const at::CUDAHooksInterface& cuda = at::detail::getCUDAHooks();
  const bool cudnn = cuda.hasCuDNN() && context.userEnabledCuDNN();
  return {{"multiprocessors", absl::StrCat(model.multiprocessors)},
          {"cuda", absl::StrCat(cuda.versionCUDART())},
          {"cublas", collective::CublasVersion()},
          {"cudnn", cudnn ? absl::StrCat(cuda.versionRuntimeCuDNN()) : "off"},
          {"float32", Float32Precisions(at::Float32Backend::CUDA)},
          {"reduced_precision",
           absl::StrCat("fp16 ", static_cast<int>(context.allowFP16ReductionCuBLAS()), ", bf16 ",
                        static_cast<int>(context.allowBF16ReductionCuBLAS()),
                        ", fp16 accumulation ", context.allowFP16AccumulationCuBLAS())},
          {"attention", absl::StrCat("flash ", context.userEnabledFlashSDP(), ", efficient ",
                                     context.userEnabledMemEfficientSDP(), ", cudnn ",
                                     context.userEnabledCuDNNSDP())},
          {"CUBLAS_WORKSPACE_CONFIG", ValueOrUnset("CUBLAS_WORKSPACE_CONFIG")},
          {"NVIDIA_TF32_OVERRIDE", ValueOrUnset("NVIDIA_TF32_OVERRIDE")}};
}

}  // namespace

JobFingerprint DescribeKernels(c10::Device device) {
  JobFingerprint fingerprint{{"pytorch", TORCH_VERSION}};
  JobFingerprint settings;
  if (device.is_cpu()) {
    fingerprint["processor"] = at::get_cpu_capability();
    settings = {{"float32", Float32Precisions(at::Float32Backend::MKLDNN)}};
  } else {
    const absl::StatusOr<GpuModel> model = ModelOfGpu(device.index());
    if (!model.ok()) FailJob(std::string(model.status().message()));
    fingerprint["processor"] = model->name;
    settings = GpuSettings(*model);
  }
  for (const auto& [name, value] : settings)
    fingerprint[absl::StrCat(kKernelEntryPrefix, name)] = value;
  return fingerprint;
}

}  // namespace lockstep::engine
