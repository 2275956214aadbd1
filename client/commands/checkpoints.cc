// `lockstep checkpoints` lists the checkpoints in a job's folder, and verifies their checksums.

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "checkpoint/store.h"
#include "client/commands/checkpoint_source.h"
#include "client/commands/commands.h"
#include "client/output/json.h"
#include "client/output/tables.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace lockstep::client {
namespace {

struct CheckpointsOptions {
  CheckpointSourceOptions source;
  bool no_verify = false;
  bool json = false;
};

absl::StatusOr<int> CheckpointsCommand(const CheckpointsOptions& options,
                                       const GlobalOptions& global) {
  ASSIGN_OR_RETURN(const CheckpointSource source,
                   FindCheckpoints(options.source, global.connection));
  const checkpoint::Store store(source.folder);
  ASSIGN_OR_RETURN(const auto entries, store.List());
  if (entries.empty()) return absl::NotFoundError(source.folder + " holds no committed checkpoint");

  Table table{{"RUN", "STEP", "SIZE", "TAGS", "STATE", "PATH"}};
  nlohmann::ordered_json rows = nlohmann::ordered_json::array();
  std::vector<std::string> faults;
  for (const auto& [name, read] : entries) {
    const std::string path = store.PathOf(name);
    const absl::Status status = options.no_verify ? read.status() : checkpoint::Read(path).status();
    if (absl::IsUnavailable(status)) return status;
    // The job may have pruned this checkpoint since it was listed.
    if (!status.ok() && !checkpoint::IsMarked(path).value_or(true)) continue;
    std::string state = options.no_verify ? "unverified" : "whole";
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
  std::cout << (options.json ? DumpJson({{"checkpoints", rows}}) + "\n" : FormatTable(table));
  if (faults.empty()) return 0;
  return absl::DataLossError(Printable(absl::StrJoin(faults, "; ")));
}

}  // namespace

void AddCheckpointsCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("checkpoints", "List a job's checkpoints, and verify them", CheckpointsCommand);
  AddCheckpointSourceFlags(app, options.source);
  AddJsonFlag(app, options.json);
  app.add_flag("--no-verify", options.no_verify, "Read the manifests alone");
}

}  // namespace lockstep::client
