// `lockstep resume` puts a paused job back into the queue.

#include "client/commands/commands.h"
#include "client/output/report.h"
#include "common/base/status.h"

namespace lockstep::client {
namespace {

struct ResumeOptions {
  std::string job;
  bool json = false;
};

absl::StatusOr<int> ResumeCommand(const ResumeOptions& options, const GlobalOptions& global) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(global.connection));
  ASSIGN_OR_RETURN(const std::string job, client->Resume(options.job));
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client->GetStatus(job, /*brief=*/true));
  RETURN_IF_ERROR(PrintJobState(options.json, job, status, "no longer paused"));
  return 0;
}

}  // namespace

void AddResumeCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("resume", "Put a paused job back into the queue", ResumeCommand);
  AddJobArgument(app, options.job);
  AddJsonFlag(app, options.json);
}

}  // namespace lockstep::client
