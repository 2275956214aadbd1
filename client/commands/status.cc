// `lockstep status` prints one job in detail, or the tables of all jobs and nodes.

#include "common/base/status.h"

#include "client/commands/commands.h"
#include "client/output/json.h"
#include "client/output/report.h"
#include "client/output/tables.h"

namespace lockstep::client {
namespace {

struct StatusOptions {
  std::string job;
  bool json = false;
};

absl::StatusOr<int> StatusCommand(const StatusOptions& options, const GlobalOptions& global) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(global.connection));
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status,
                   client->GetStatus(options.job, /*brief=*/options.job.empty() && !options.json));
  if (status.has_warning()) PrintWarning(status.warning());
  if (options.job.empty()) {
    std::cout << (options.json ? ToJson(status) + "\n"
                               : FormatJobs(status) + "\n" + FormatNodes(status));
    return 0;
  }
  for (const v1::JobStatus& job : status.jobs()) {
    std::cout << (options.json ? ToJson(job) + "\n" : FormatJob(job));
  }
  return 0;
}

}  // namespace

void AddStatusCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("status", "Show one job, or all jobs and nodes", StatusCommand);
  AddJobArgument(app, options.job)->required(false);
  AddJsonFlag(app, options.json);
}

}  // namespace lockstep::client
