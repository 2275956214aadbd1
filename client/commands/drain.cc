// `lockstep drain` moves the trainers off a node, as before maintenance.

#include <nlohmann/json.hpp>

#include "client/commands/commands.h"
#include "client/output/report.h"
#include "common/base/status.h"

namespace lockstep::client {
namespace {

struct DrainOptions {
  std::string node;
  bool undo = false;
  bool json = false;
};

absl::StatusOr<int> DrainCommand(const DrainOptions& options, const GlobalOptions& global) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(global.connection));
  RETURN_IF_ERROR(client->Drain(options.node, options.undo));
  PrintResult(
      options.json, {{"node", options.node}, {"drained", !options.undo}},
      absl::StrCat("node ", options.node, options.undo ? " takes trainers again" : " is draining"));
  return 0;
}

}  // namespace

void AddDrainCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("drain", "Move trainers off a node, and keep new ones away", DrainCommand);
  app.add_option("node", options.node, "The worker's name")->required();
  app.add_flag("--undo", options.undo, "Let the node take trainers again");
  AddJsonFlag(app, options.json);
}

}  // namespace lockstep::client
