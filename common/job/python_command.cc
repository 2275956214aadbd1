#include "common/job/python_command.h"

#include <filesystem>

namespace lockstep {

std::optional<PythonCommand> PythonCommand::Parse(std::span<const std::string> words) {
  if (words.empty()) return std::nullopt;
  const std::string program = std::filesystem::path(words[0]).filename();
  if (!program.starts_with("python") ||
      program.find_first_not_of("0123456789.", std::size("python") - 1) != std::string::npos) {
    return std::nullopt;
  }
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (!word.starts_with('-') || (word == "-m" && i + 1 < words.size())) {
      const auto [interpreter, script] = std::pair(words.first(i), words.subspan(i));
      return PythonCommand{{interpreter.begin(), interpreter.end()},
                           {script.begin(), script.end()}};
    }
    if (word == "-W" || word == "-X") {
      ++i;
    } else if (!word.starts_with("-W") && !word.starts_with("-X") &&
               (word == "-" || word.find_first_not_of("BOsu", 1) != std::string::npos)) {
      break;
    }
  }
  return std::nullopt;
}

}  // namespace lockstep
