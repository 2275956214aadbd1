// lockstep-trainer, the program that trains and exports the built-in models.

#include <cstdlib>
#include <exception>
#include <iostream>
#include <string_view>
#include <vector>

#include <absl/log/initialize.h>
#include <google/protobuf/util/json_util.h>
#include <torch/cuda.h>
#include <torch/version.h>

#include "common/base/status.h"
#include "common/job/job_spec.h"
#include "common/net/protocol.h"
#include "lockstep/process.h"
#include "worker/builtin/export.h"
#include "worker/builtin/train.h"
#include "worker/collective/cuda.h"
#include "worker/collective/errors.h"

namespace lockstep::builtin {
namespace {

constexpr char kUsage[] =
    R"(Lockstep's built-in trainer. Other programs run it; use 'lockstep run' instead.

usage: lockstep-trainer train
       lockstep-trainer export INPUT.safetensors OUTPUT.pt
       lockstep-trainer export-optimizer INPUT.safetensors OUTPUT.pt JOB
       lockstep-trainer describe    prints PyTorch's version, whether it has NCCL, its number
                                    of GPUs, and NCCL's version or what is wrong with it
)";

absl::Status TrainFromEnvironment() {
  const char* json = std::getenv(kSpecVariable);
  if (json == nullptr) return BadInput("a worker starts this program; use 'lockstep run JOB.yaml'");
  v1::JobSpec spec;
  RETURN_IF_ERROR(WithContext(google::protobuf::util::JsonStringToMessage(json, &spec),
                              "this worker's Lockstep does not understand the job; upgrade it"));
  if (const auto fault = CompleteJobSpec(spec)) return BadInput(fault->message);
  return Train(spec);
}

int Main(const std::vector<std::string_view>& arguments) {
  absl::InitializeLog();
  if (arguments.size() == 1 && arguments[0] == "train") {
    const absl::Status status = TrainFromEnvironment();
    if (status.ok()) return 0;
    if (!absl::IsUnavailable(status)) fail(status.message());
    // The data may be within reach again for the trainer that replaces this one.
    std::cerr << status.message() << '\n';
    return 1;
  }
  if (arguments.size() == 3 && arguments[0] == "export") {
    const absl::Status status = ConvertToPt(arguments[1], arguments[2]);
    if (!status.ok()) std::cerr << status.message() << '\n';
    return status.ok() ? 0 : 1;
  }
  if (arguments.size() == 4 && arguments[0] == "export-optimizer") {
    const absl::StatusOr<std::string> warning =
        ConvertOptimizerToPt(arguments[1], arguments[2], std::string(arguments[3]));
    if (!warning.ok()) std::cerr << warning.status().message() << '\n';
    std::cout << warning.value_or("");
    return warning.ok() ? 0 : 1;
  }
  if (arguments.size() == 1 && arguments[0] == "describe") {
    const absl::StatusOr<collective::nccl::Api> nccl = collective::NcclOfPyTorch();
    std::cout << TORCH_VERSION << ' ' << nccl.ok() << ' '
              << static_cast<int>(torch::cuda::device_count()) << ' '
              << (nccl.ok() ? nccl->version : nccl.status().message()) << '\n';
    return 0;
  }
  const bool asked = arguments.size() == 1 && (arguments[0] == "--help" || arguments[0] == "-h");
  (asked ? std::cout : std::cerr) << kUsage;
  return asked ? 0 : 2;
}

}  // namespace
}  // namespace lockstep::builtin

int main(int argc, char** argv) {
  try {
    return lockstep::builtin::Main({argv + 1, argv + argc});
  } catch (const lockstep::Error&) {
    return 1;  // The coordinator has been told already.
  } catch (const std::exception& error) {
    std::cerr << lockstep::collective::Summary(error) << '\n';
    return 1;
  }
}
