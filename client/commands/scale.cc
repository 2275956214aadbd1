// `lockstep scale` changes the least and the most slots that a job uses.

#include <nlohmann/json.hpp>

#include "client/commands/commands.h"
#include "client/output/report.h"
#include "common/base/status.h"

namespace lockstep::client {
namespace {

struct ScaleOptions {
  std::string job;
  std::optional<int> min;
  std::optional<int> max;
  bool json = false;
};

absl::StatusOr<int> ScaleCommand(const ScaleOptions& options, const GlobalOptions& global) {
  if (!options.min && !options.max) return BadInput("scale needs --min, --max or both");
  ASSIGN_OR_RETURN(const auto client, Client::Open(global.connection));
  ASSIGN_OR_RETURN(const auto size, client->Scale(options.job, options.min, options.max));
  PrintResult(
      options.json, {{"min", size.min()}, {"max", size.max()}},
      absl::StrCat("job ", options.job, " now takes ", size.min(), " to ", size.max(), " slots"));
  return 0;
}

}  // namespace

void AddScaleCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("scale", "Change how many slots a job uses", ScaleCommand);
  AddJobArgument(app, options.job);
  app.add_option("--min", options.min, "With fewer trainers the job saves and waits");
  app.add_option("--max", options.max, "The job grows into free slots up to here");
  AddJsonFlag(app, options.json);
}

}  // namespace lockstep::client
