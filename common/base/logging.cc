#include "common/base/logging.h"

#include <cstdlib>

#include <absl/log/globals.h>
#include <absl/strings/numbers.h>

namespace lockstep {

void SetLogLevelFromEnvironment() {
  const char* text = std::getenv(kVerboseVariable);
  int level = 0;
  if (text == nullptr || !absl::SimpleAtoi(text, &level) || level < 1) return;
  absl::SetGlobalVLogLevel(level);
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
}

}  // namespace lockstep
