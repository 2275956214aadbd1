// Defines libFuzzer's entry points. LOCKSTEP_FUZZ names the target, whose seeds go into
// LOCKSTEP_CORPUS.

#include <cstdint>
#include <cstdlib>

#include <absl/log/check.h>
#include <absl/strings/str_cat.h>

#include "common/os/files.h"
#include "tests/fuzz/targets.h"

namespace {

const lockstep::fuzz::Target& ChosenTarget() {
  const char* name = std::getenv("LOCKSTEP_FUZZ");
  CHECK(name != nullptr) << "run this through ./dev fuzz";
  return lockstep::fuzz::Targets().at(name);
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  if (const char* corpus = std::getenv("LOCKSTEP_CORPUS")) {
    for (int number = 0; const std::string& seed : ChosenTarget().seeds)
      CHECK_OK(lockstep::WriteFile(absl::StrCat(corpus, "/seed-", number++), seed));
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ChosenTarget().run({reinterpret_cast<const char*>(data), size});
  return 0;
}
