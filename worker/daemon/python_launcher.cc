#include "worker/daemon/python_launcher.h"

#include <glob.h>

#include <filesystem>

#include <absl/base/no_destructor.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include "common/job/python_command.h"
#include "common/os/process.h"

namespace lockstep::daemon {
namespace {

// The launcher comes from the worker's own installation, so a job's Python needs no Lockstep.
std::string FindLauncher() {
  const std::string prefix = absl::StrReplaceAll(
      std::filesystem::path(SiblingProgram("lockstep-worker")).parent_path().parent_path().string(),
      {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}});
  std::string launcher;
  // These are the layouts of a build, of `pip install --target`, and of an installation.
  for (const char* packages : {"python", ".", "lib*/python3*/*-packages"}) {
    const std::string pattern = absl::StrCat(prefix, "/", packages, "/lockstep/_launcher/start.py");
    glob_t found{};
    if (launcher.empty() && glob(pattern.c_str(), 0, nullptr, &found) == 0)
      launcher = *found.gl_pathv;
    globfree(&found);
  }
  return launcher;
}

}  // namespace

std::optional<std::vector<std::string>> ThroughLauncher(const std::vector<std::string>& command,
                                                        const std::vector<std::string>& flags) {
  static const absl::NoDestructor launcher(FindLauncher());
  const std::optional<PythonCommand> python = PythonCommand::Parse(command);
  if (!python || launcher->empty()) return std::nullopt;
  std::vector<std::string> words = python->interpreter;
  words.push_back(*launcher);
  words.insert(words.end(), flags.begin(), flags.end());
  words.emplace_back("--");
  words.insert(words.end(), python->script.begin(), python->script.end());
  return words;
}

}  // namespace lockstep::daemon
