#include "client/job_file.h"

#include <algorithm>
#include <cstdlib>

#include "client/yaml_reader.h"
#include "common/files.h"
#include "common/job_spec.h"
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

}  // namespace

absl::StatusOr<v1::JobSpec> LoadJobFile(const fs::path& path,
                                        const std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(std::string text, ReadFile(path));
  // YAML allows a lone carriage return to end a line, but the parser does not.
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  v1::JobSpec spec;
  YamlReader reader(spec);
  RETURN_IF_ERROR(reader.ReadDocument(text, path.string()));
  for (const std::string& assignment : overrides) RETURN_IF_ERROR(reader.Override(assignment));

  std::error_code error;
  const fs::path folder = fs::canonical(fs::absolute(path, error).parent_path(), error);
  if (error) {
    return absl::ErrnoToStatus(error.value(), "cannot find the folder of " + path.string());
  }
  if (folder.string() != ValidUtf8(folder.string())) {
    return BadInput("the name of the folder ", ValidUtf8(folder.string()),
                    " is not UTF-8; rename it");
  }
  if (spec.name().empty()) spec.set_name(ValidUtf8(path.stem().string()));
  ResolvePaths(spec, folder);
  if (const auto fault = CompleteJobSpec(spec)) {
    return BadInput(reader.Origin(fault->key), ": ", fault->message);
  }
  return spec;
}

}  // namespace lockstep::client
