// `lockstep list` prints the table of jobs.

#include "client/commands/commands.h"
#include "client/output/json.h"
#include "client/output/report.h"
#include "client/output/tables.h"
#include "common/base/status.h"

namespace lockstep::client {
namespace {

struct ListOptions {
  bool json = false;
};

absl::StatusOr<int> ListCommand(const ListOptions& options, const GlobalOptions& global) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(global.connection));
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status,
                   client->GetStatus("", /*brief=*/!options.json));
  if (status.has_warning()) PrintWarning(status.warning());
  std::cout << (options.json ? ToJsonList("jobs", status.jobs()) + "\n" : FormatJobs(status));
  return 0;
}

}  // namespace

void AddListCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("list", "List the jobs, and what each waits for", ListCommand);
  AddJsonFlag(app, options.json);
}

}  // namespace lockstep::client
