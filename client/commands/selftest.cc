// Hands over to the selftest, which is in Python because its references are plain PyTorch.

#include <unistd.h>

#include <cerrno>

#include "client/commands/commands.h"
#include "common/base/status.h"
#include "common/os/process.h"

namespace lockstep::client {

absl::StatusOr<int> SelftestCommand(const Arguments& arguments) {
  const std::string script = SiblingProgram("lockstep-selftest");
  if (script.find('/') == std::string::npos) {
    return BadInput("the selftest comes with the Python module, which this installation lacks; ",
                    "install the wheel, or build with LOCKSTEP_BUILD_PYTHON=ON");
  }
  std::vector<const char*> words{script.c_str()};
  if (!arguments.part.empty()) words.push_back(arguments.part.c_str());
  if (arguments.device == "cpu") words.push_back("--device=cpu");
  if (arguments.json) words.push_back("--json");
  words.push_back(nullptr);
  execv(script.c_str(), const_cast<char* const*>(words.data()));
  return absl::ErrnoToStatus(errno, "cannot start the Python in the first line of " + script);
}

}  // namespace lockstep::client
