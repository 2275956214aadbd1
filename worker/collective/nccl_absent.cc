// Takes the place of nccl.cc in a build without CUDA.

#include <stdexcept>

#include "worker/collective/backend.h"

namespace lockstep::collective {
namespace {

constexpr char kExplanation[] =
    "this trainer has a GPU slot, but Lockstep was built without CUDA; use a CUDA build, or pass "
    "--device cpu";

}  // namespace

bool HasNccl() { return false; }
BackendKind Nccl(c10::Device /*gpu*/) { throw std::runtime_error(kExplanation); }
std::string GpuModel(c10::Device /*gpu*/) { throw std::runtime_error(kExplanation); }

}  // namespace lockstep::collective
