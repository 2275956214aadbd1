#include "client/job_file.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "client/yaml_reader.h"
#include "common/files.h"
#include "common/job_spec.h"
#include "common/process.h"
#include "common/status.h"
#include "common/text.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

void MakeAbsolute(std::string& path, const fs::path& folder) {
  if (path.empty()) return;
  const char* home = std::getenv("HOME");
  const bool in_home = home != nullptr && path.starts_with("~/");
  // Each ".." stays, because removing it would change the meaning of a path through a link.
  fs::path absolute;
  for (const fs::path& part : in_home ? fs::path(home) / path.substr(2) : folder / path) {
    if (part != "." && !part.empty()) absolute /= part;
  }
  path = absolute;
}

void ResolvePaths(v1::JobSpec& spec, const fs::path& folder) {
  if (spec.working_dir().empty() && !spec.command().empty()) spec.set_working_dir(folder);
  if (spec.checkpoint().dir().empty()) {
    spec.mutable_checkpoint()->set_dir("checkpoints/" + spec.name());
  }
  MakeAbsolute(*spec.mutable_working_dir(), folder);
  MakeAbsolute(*spec.mutable_checkpoint()->mutable_dir(), folder);
  const auto resolve_split = [&](v1::SplitSpec& split) {
    for (std::string* path :
         {split.mutable_inputs(), split.mutable_targets(), split.mutable_text()}) {
      MakeAbsolute(*path, folder);
    }
  };
  if (spec.data().has_train()) resolve_split(*spec.mutable_data()->mutable_train());
  if (spec.data().has_eval()) resolve_split(*spec.mutable_data()->mutable_eval());
}

// Relative paths start at `home`, and `name` is the job's unless it has one.
absl::Status Complete(v1::JobSpec& spec, YamlReader& reader,
                      const std::vector<std::string>& overrides, const fs::path& home,
                      const std::string& name) {
  for (const std::string& assignment : overrides) RETURN_IF_ERROR(reader.Override(assignment));
  std::error_code error;
  const fs::path folder = fs::canonical(home, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot find the folder " + home.string());
  if (folder.string() != ValidUtf8(folder.string())) {
    return BadInput("the name of the folder ", ValidUtf8(folder.string()),
                    " is not UTF-8; rename it");
  }
  if (spec.name().empty()) spec.set_name(ValidUtf8(name));
  ResolvePaths(spec, folder);
  if (const auto fault = CompleteJobSpec(spec)) {
    return BadInput(reader.Origin(fault->key), ": ", fault->message);
  }
  return absl::OkStatus();
}

absl::Status AddWords(v1::JobSpec& spec, const std::vector<std::string>& words) {
  for (const std::string& word : words) {
    if (word != ValidUtf8(word)) return BadInput("the argument ", ValidUtf8(word), " is not UTF-8");
    spec.add_command(word);
  }
  return absl::OkStatus();
}

// As for torchrun, it is the one of the environment that the launcher is installed in.
std::string Interpreter() {
  const char* chosen = std::getenv("PYTHON_EXEC");
  return chosen != nullptr && *chosen != '\0' ? chosen : SiblingProgram("python3");
}

absl::StatusOr<v1::JobSpec> LoadScript(const Arguments& arguments) {
  const fs::path script = arguments.job;
  if (access(script.c_str(), R_OK) != 0) return FileError("read", script);
  v1::JobSpec spec;
  RETURN_IF_ERROR(AddWords(spec, {Interpreter(), script}));
  YamlReader reader(spec, script);
  RETURN_IF_ERROR(Complete(spec, reader, arguments.overrides, ".", script.stem()));
  return spec;
}

}  // namespace

absl::StatusOr<v1::JobSpec> LoadJobFile(const fs::path& path,
                                        const std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(std::string text, ReadFile(path));
  // YAML allows a lone carriage return to end a line, but the parser does not.
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  v1::JobSpec spec;
  YamlReader reader(spec, path);
  RETURN_IF_ERROR(reader.ReadDocument(text));
  RETURN_IF_ERROR(Complete(spec, reader, overrides, ("." / path).parent_path(), path.stem()));
  return spec;
}

absl::StatusOr<v1::JobSpec> LoadJob(const Arguments& arguments) {
  ASSIGN_OR_RETURN(v1::JobSpec spec, IsScript(arguments.job)
                                         ? LoadScript(arguments)
                                         : LoadJobFile(arguments.job, arguments.overrides));
  if (spec.command().empty() && !arguments.rest.empty()) {
    return BadInput("the job has no command to pass ", ValidUtf8(arguments.rest[0]), " to");
  }
  RETURN_IF_ERROR(AddWords(spec, arguments.rest));
  return spec;
}

}  // namespace lockstep::client
