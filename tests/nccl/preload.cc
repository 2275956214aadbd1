// With this library in LD_PRELOAD, a trainer on a CPU takes the GPU's path, over the stand-in. In a
// probe, the stand-in's events are points for faults, and the rare ones are noted.

#include <string>

#include "tests/nccl/backend.h"
#include "worker/collective/cuda.h"

namespace lockstep {
namespace {

bool TellProbe(const char* event) {
  static const auto note =
      reinterpret_cast<void (*)(const char*)>(dlsym(RTLD_DEFAULT, "ProbeNote"));
  static const auto reach =
      reinterpret_cast<bool (*)(const char*)>(dlsym(RTLD_DEFAULT, "ProbeReachThrows"));
  if (note == nullptr) return false;
  const std::string name = event;
  if (name != "nccl_kernel" && name != "nccl_send")
    note((R"({"nccl": ")" + name + R"("})").c_str());
  return reach(event);
}

}  // namespace

absl::StatusOr<collective::BackendKind> collective::BackendFor(c10::Device /*device*/) {
  test::stand_in::SetHook(TellProbe);
  return test::NcclOnCpus();
}

}  // namespace lockstep
