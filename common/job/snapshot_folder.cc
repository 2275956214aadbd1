#include "common/job/snapshot_folder.h"

#include <map>
#include <optional>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

#include "common/base/hash.h"
#include "common/job/python_command.h"

namespace lockstep {

std::string SnapshotSeries(const v1::JobSpec& spec) {
  // Stored snapshots are found by this hash, so it must never change.
  Hasher hasher;
  const auto add = [&](std::string_view word) { hasher.Add(absl::StrCat(word.size(), ":", word)); };
  add(absl::StripSuffix(spec.checkpoint().dir(), "/"));
  // The interpreter's path may differ from one day to the next.
  const std::vector<std::string> command(spec.command().begin(), spec.command().end());
  const std::optional<PythonCommand> python = PythonCommand::Parse(command);
  for (const std::string& word : python ? python->script : command) add(word);
  for (const auto& [name, value] : std::map(spec.env().begin(), spec.env().end()))
    add(absl::StrCat(name, "=", value));
  return hasher.Hex().substr(0, 12);
}

std::string SeriesFolder(std::string_view dir, std::string_view series) {
  return absl::StrCat(absl::StripSuffix(dir, "/"), "/snapshots-", series);
}

}  // namespace lockstep
