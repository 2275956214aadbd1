#include <iostream>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "checkpoint/store.h"
#include "client/commands/checkpoint_source.h"
#include "client/output/json.h"
#include "client/output/tables.h"
#include "common/base/status.h"

namespace lockstep::client {

absl::StatusOr<int> CheckpointsCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const CheckpointSource source, FindCheckpoints(arguments));
  const checkpoint::Store store(source.folder);
  ASSIGN_OR_RETURN(const auto entries, store.List());
  if (entries.empty()) return absl::NotFoundError(source.folder + " holds no committed checkpoint");

  Table table{{"RUN", "STEP", "SIZE", "TAGS", "STATE", "PATH"}};
  nlohmann::ordered_json rows = nlohmann::ordered_json::array();
  std::vector<std::string> faults;
  for (const auto& [name, read] : entries) {
    const std::string path = store.PathOf(name);
    const absl::Status status =
        arguments.unverified ? read.status() : checkpoint::Read(path).status();
    if (absl::IsUnavailable(status)) return status;
    // The job may have pruned it meanwhile.
    if (!status.ok() && !checkpoint::IsMarked(path).value_or(true)) continue;
    std::string state = arguments.unverified ? "unverified" : "whole";
    if (!status.ok()) {
      state = checkpoint::IsDamage(status) ? "damaged" : "unreadable";
      faults.push_back(absl::StrCat(name.ToString(), " is ", state, ": ", status.message()));
    }
    const checkpoint::Manifest manifest = read.value_or(checkpoint::Manifest());
    uint64_t bytes = 0;
    for (const auto& [file, entry] : manifest.files) bytes += entry.size;
    table.push_back({absl::StrCat(name.run), absl::StrCat(name.step),
                     absl::StrFormat("%.1f MB", static_cast<double>(bytes) / 1e6),
                     manifest.tags.empty() ? "-" : absl::StrJoin(manifest.tags, ","), state, path});
    rows.push_back({{"run", name.run},
                    {"step", name.step},
                    {"bytes", bytes},
                    {"tags", manifest.tags},
                    {"weights_hash", checkpoint::WeightsHash(manifest)},
                    {"state", state},
                    {"path", path}});
    if (!status.ok()) rows.back()["error"] = status.message();
  }
  std::cout << (arguments.json ? Dump({{"checkpoints", rows}}) + "\n" : Align(table));
  if (faults.empty()) return 0;
  return absl::DataLossError(Printable(absl::StrJoin(faults, "; ")));
}

}  // namespace lockstep::client
