// `lockstep pause` saves a job and frees its slots until `lockstep resume`.

#include "client/commands/commands.h"
#include "client/output/report.h"
#include "common/base/status.h"

namespace lockstep::client {
namespace {

struct PauseOptions {
  std::string job;
  bool json = false;
};

absl::StatusOr<int> PauseCommand(const PauseOptions& options, const GlobalOptions& global) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(global.connection));
  ASSIGN_OR_RETURN(const std::string job, client->Pause(options.job));
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client->GetStatus(job, /*brief=*/true));
  RETURN_IF_ERROR(PrintJobState(options.json, job, status, "saving and pausing"));
  return 0;
}

}  // namespace

void AddPauseCommand(CommandSet& commands) {
  const auto [app, options] = commands.Add("pause", "Save a job and free its slots", PauseCommand);
  AddJobArgument(app, options.job);
  AddJsonFlag(app, options.json);
}

}  // namespace lockstep::client
