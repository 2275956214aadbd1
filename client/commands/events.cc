// `lockstep events` prints what has happened to a job, without the figures of its training.

#include <absl/time/time.h>

#include "client/commands/commands.h"
#include "client/output/json.h"
#include "common/base/status.h"
#include "common/job/event_text.h"

namespace lockstep::client {
namespace {

struct EventsOptions {
  std::string job;
  bool follow = false;
  bool json = false;
};

absl::StatusOr<int> EventsCommand(const EventsOptions& options, const GlobalOptions& global) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(global.connection));
  RETURN_IF_ERROR(
      client->ReadEvents(options.job, 0, options.follow, [&](const v1::ReadEventsResponse& page) {
        for (const v1::Event& event : page.events()) {
          // These events tell how training goes, not what happened to the job.
          if (event.has_step() || event.has_epoch() || event.has_eval() || event.has_checkpoint() ||
              event.has_metrics()) {
            continue;
          }
          if (options.json) {
            std::cout << EventToJson(event) << '\n';
          } else if (const std::optional<std::string> line = FormatEvent(event)) {
            const absl::Time time = absl::UnixEpoch() + absl::Seconds(event.time());
            std::cout << absl::FormatTime("%F %H:%M:%E3S  ", time, absl::LocalTimeZone()) << *line
                      << '\n';
          }
        }
        std::cout << std::flush;
      }));
  return 0;
}

}  // namespace

void AddEventsCommand(CommandSet& commands) {
  const auto [app, options] = commands.Add(
      "events", "List a job's changes of membership, and what each cost", EventsCommand);
  AddJobArgument(app, options.job);
  app.add_flag("-f,--follow", options.follow, "Go on until the job ends");
  AddJsonFlag(app, options.json, "Print one event per line");
}

}  // namespace lockstep::client
