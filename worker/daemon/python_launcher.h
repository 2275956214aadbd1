#pragma once

#include <optional>
#include <string>
#include <vector>

// This file finds python/lockstep/_launcher, which runs a script as a template or with snapshots.
namespace lockstep::daemon {

// Returns the command that has the launcher run the script of `command`, with the launcher's
// `flags`. Returns nothing if `command` is no PythonCommand, or if this installation lacks the
// Python package.
std::optional<std::vector<std::string>> ThroughLauncher(const std::vector<std::string>& command,
                                                        const std::vector<std::string>& flags);

}  // namespace lockstep::daemon
