// `lockstep cancel` ends a job, by default after saving it.

#include "client/commands/commands.h"
#include "client/output/report.h"
#include "common/base/status.h"

namespace lockstep::client {
namespace {

struct CancelOptions {
  std::string job;
  bool now = false;
  bool json = false;
};

absl::StatusOr<int> CancelCommand(const CancelOptions& options, const GlobalOptions& global) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(global.connection));
  ASSIGN_OR_RETURN(const std::string job, client->Cancel(options.job, options.now));
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client->GetStatus(job, /*brief=*/true));
  RETURN_IF_ERROR(PrintJobState(options.json, job, status, "saving and stopping"));
  return 0;
}

}  // namespace

void AddCancelCommand(CommandSet& commands) {
  const auto [app, options] = commands.Add("cancel", "Save a job and stop it", CancelCommand);
  AddJobArgument(app, options.job);
  app.add_flag("--now", options.now, "Stop without saving");
  AddJsonFlag(app, options.json);
}

}  // namespace lockstep::client
