// `lockstep selftest` replaces this process with the program lockstep-selftest, which is in Python
// because it compares with plain PyTorch.

#include <unistd.h>

#include <cerrno>

#include "client/commands/commands.h"
#include "common/base/status.h"
#include "common/os/process.h"

namespace lockstep::client {
namespace {

struct SelftestOptions {
  std::string part;
  std::string device;
  bool json = false;
};

absl::StatusOr<int> SelftestCommand(const SelftestOptions& options,
                                    const GlobalOptions& /*global*/) {
  const std::string script = SiblingProgram("lockstep-selftest");
  if (script.find('/') == std::string::npos) {
    return BadInput("the selftest comes with the Python module, which this installation lacks; ",
                    "install the wheel, or build with LOCKSTEP_BUILD_PYTHON=ON");
  }
  std::vector<const char*> words{script.c_str()};
  if (!options.part.empty()) words.push_back(options.part.c_str());
  if (options.device == "cpu") words.push_back("--device=cpu");
  if (options.json) words.push_back("--json");
  words.push_back(nullptr);
  execv(script.c_str(), const_cast<char* const*>(words.data()));
  return absl::ErrnoToStatus(errno, "cannot start the Python in the first line of " + script);
}

}  // namespace

void AddSelftestCommand(CommandSet& commands) {
  const auto [app, options] = commands.Add(
      "selftest", "Show that Lockstep works on this machine's GPUs, and how fast", SelftestCommand);
  app.add_option("part", options.part, "Default: all three")
      ->check(CLI::IsMember({"works", "recovers", "figures"}));
  app.add_option("--device", options.device, "cpu rehearses it with small models")
      ->check(CLI::IsMember({"cuda", "cpu"}));
  AddJsonFlag(app, options.json, "Print one result per line");
}

}  // namespace lockstep::client
