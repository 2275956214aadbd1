#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

// A PythonCommand is a command that has Python run a script or a module, cut in two.
struct PythonCommand {
  // Returns nothing for any other command, and for one with an uncommon flag for the interpreter.
  static std::optional<PythonCommand> Parse(std::span<const std::string> words);

  // This is the program with its own flags, such as {"python3", "-u"}.
  std::vector<std::string> interpreter;
  // This is the script, or "-m" and the module, with the arguments.
  std::vector<std::string> script;
};

}  // namespace lockstep
