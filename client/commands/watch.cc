// `lockstep watch` shows a job's progress until the job ends.

#include "client/commands/commands.h"
#include "client/output/display.h"
#include "client/output/tensorboard.h"
#include "common/base/status.h"

namespace lockstep::client {
namespace {

struct WatchOptions {
  std::string job;
  int64_t since = 0;
  std::string tensorboard_folder;
  bool json = false;
};

absl::StatusOr<int> WatchCommand(const WatchOptions& options, const GlobalOptions& global) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(global.connection));
  ASSIGN_OR_RETURN(TensorBoardWriter board, TensorBoardWriter::Open(options.tensorboard_folder));
  Display display(options.json, /*with_logs=*/false);
  v1::JobState state = v1::JOB_STATE_UNSPECIFIED;
  RETURN_IF_ERROR(client->ReadEvents(
      options.job, options.since, /*follow=*/true, [&](const v1::ReadEventsResponse& page) {
        display.Show(page);
        if (const absl::Status written = board.Write(page); !written.ok())
          display.Note(absl::StrCat("lockstep: warning: ", written.message()));
        state = page.final_state();
      }));
  if (state == v1::JOB_STATE_SUCCEEDED) return 0;
  return display.ReportFailure("the job has ended as " + StateName(state));
}

}  // namespace

void AddWatchCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("watch", "Follow a job to its end; exits 0 if it succeeds", WatchCommand);
  AddJobArgument(app, options.job);
  app.add_option("--since", options.since, "Begin after the event with this seq")
      ->check(CLI::NonNegativeNumber);
  AddTensorBoardFlag(app, options.tensorboard_folder);
  AddJsonFlag(app, options.json, "Print one event per line");
}

}  // namespace lockstep::client
