// `lockstep profile` shows where the steps of a running job spend their time.

#include "client/output/profile.h"

#include <filesystem>

#include "client/commands/commands.h"
#include "client/output/tables.h"
#include "common/base/status.h"
#include "common/os/files.h"

namespace lockstep::client {
namespace {

struct ProfileOptions {
  std::string job;
  int steps = 100;
  std::string trace_file;
  bool force = false;
  bool json = false;
};

absl::StatusOr<int> ProfileCommand(const ProfileOptions& options, const GlobalOptions& global) {
  const std::string& trace = options.trace_file;
  if (std::error_code ignored; !options.force && std::filesystem::exists(trace, ignored)) {
    return BadInput(trace, " exists; pass --force to replace it");
  }
  ASSIGN_OR_RETURN(const auto client, Client::Open(global.connection));
  ASSIGN_OR_RETURN(const v1::ProfileJobResponse timelines, client->Profile(options.job));
  ASSIGN_OR_RETURN(const Profile profile, Profile::FromTimelines(timelines, options.steps));
  std::cout << (options.json ? profile.Json() : FormatProfile(profile));
  if (!trace.empty()) RETURN_IF_ERROR(WriteFile(trace, profile.Trace()));
  return 0;
}

}  // namespace

void AddProfileCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("profile", "Show where a running job's steps spend their time", ProfileCommand);
  AddJobArgument(app, options.job);
  app.add_option("--steps", options.steps, "Average over at most this many of the latest")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  app.add_option("--trace", options.trace_file,
                 "Also write those steps to a file that Perfetto opens");
  app.add_flag("--force", options.force, "Replace that file if it exists");
  AddJsonFlag(app, options.json);
}

}  // namespace lockstep::client
