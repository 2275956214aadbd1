#include "common/os/gpu_driver.h"

#include <dlfcn.h>

#include <array>
#include <cstdlib>
#include <string_view>

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>

#include "common/base/status.h"

namespace lockstep {
namespace {

// These values are from cuda.h.
constexpr int kCudaStubLibrary = 34;
constexpr int kCudaNoDevice = 100;
constexpr int kCudaMultiprocessorCount = 16;

// Calls the functions of libcuda by name.
class Driver {
 public:
  // Returns why the library cannot be loaded, or "" if it is loaded.
  const std::string& load_error() const { return load_error_; }

  // Calls the function `name`, and returns its CUresult.
  template <typename... Arguments>
  int Call(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
    return function == nullptr ? kCudaStubLibrary : function(arguments...);
  }

  std::string Explain(int result) const {
    const char* text = nullptr;
    Call("cuGetErrorString", result, &text);
    return absl::StrCat(text == nullptr ? "unknown error" : text, " (CUDA error ", result, ")");
  }

 private:
  void* const library_ = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  const std::string load_error_ = library_ == nullptr ? dlerror() : "";
};

bool HasDeviceFile(const std::filesystem::path& dev) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(dev, ignored)) {
    const std::string name = entry.path().filename();
    std::string_view rest = name;
    if (absl::ConsumePrefix(&rest, "nvidia") && !rest.empty() && absl::ascii_isdigit(rest[0])) {
      return true;
    }
  }
  return false;
}

// Returns whether CUDA_VISIBLE_DEVICES hides every GPU. Slurm sets it to "NoDevFiles" for a job
// without GPUs.
bool AreAllHidden() {
  const char* value = std::getenv("CUDA_VISIBLE_DEVICES");
  if (value == nullptr) return false;
  const std::string_view visible = absl::StripAsciiWhitespace(value);
  return visible.empty() || visible.starts_with('-') || visible == "NoDevFiles";
}

absl::Status Unusable(std::string_view cause) {
  return absl::FailedPreconditionError(
      absl::StrCat("this machine's GPUs cannot be used: ", cause,
                   "; check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu"));
}

}  // namespace

absl::StatusOr<int> CountGpus(const std::filesystem::path& dev) {
  if (AreAllHidden()) return 0;
  const Driver driver;
  if (!driver.load_error().empty()) {
    return HasDeviceFile(dev) ? absl::StatusOr<int>(Unusable(driver.load_error())) : 0;
  }
  int count = 0;
  int result = driver.Call("cuInit", 0U);
  if (result == 0) result = driver.Call("cuDeviceGetCount", &count);
  const bool found_none = result == kCudaNoDevice || result == kCudaStubLibrary;
  if (result == 0 || (found_none && !HasDeviceFile(dev))) return count;
  return Unusable("the NVIDIA driver says: " + driver.Explain(result));
}

absl::StatusOr<GpuModel> ModelOfGpu(int index) {
  const Driver driver;
  if (!driver.load_error().empty()) return Unusable(driver.load_error());
  const auto check = [&](int result) {
    return result == 0 ? absl::OkStatus() : Unusable(driver.Explain(result));
  };
  int gpu = 0;
  std::array<char, 256> name{};
  GpuModel model;
  RETURN_IF_ERROR(check(driver.Call("cuInit", 0U)));
  RETURN_IF_ERROR(check(driver.Call("cuDeviceGet", &gpu, index)));
  RETURN_IF_ERROR(check(driver.Call("cuDeviceGetName", name.data(), int{name.size()}, gpu)));
  RETURN_IF_ERROR(check(
      driver.Call("cuDeviceGetAttribute", &model.multiprocessors, kCudaMultiprocessorCount, gpu)));
  model.name = name.data();
  return model;
}

absl::StatusOr<std::string> PciAddressOfGpu(int index) {
  const Driver driver;
  if (!driver.load_error().empty()) return Unusable(driver.load_error());
  int gpu = 0;
  std::array<char, 32> address{};
  int result = driver.Call("cuInit", 0U);
  if (result == 0) result = driver.Call("cuDeviceGet", &gpu, index);
  if (result == 0)
    result = driver.Call("cuDeviceGetPCIBusId", address.data(), int{address.size()}, gpu);
  if (result != 0) return Unusable(driver.Explain(result));
  return absl::AsciiStrToLower(address.data());
}

}  // namespace lockstep
