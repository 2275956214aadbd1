// The commands that talk to a running coordinator.

#include <algorithm>
#include <filesystem>
#include <iostream>

#include <absl/time/time.h>

#include "client/client.h"
#include "client/commands.h"
#include "client/display.h"
#include "client/job_file.h"
#include "client/json.h"
#include "client/pack.h"
#include "client/tables.h"
#include "common/batch_sizes.h"
#include "common/files.h"
#include "common/job_spec.h"
#include "common/status.h"

namespace lockstep::client {
namespace {

// A command's sizes are not known yet, so the coordinator does this for those.
void AdviseOnSizes(v1::JobSpec spec, Client& client) {
  if (!spec.command().empty() || CompleteJobSpec(spec)) return;
  int slots = 0;
  const v1::GetStatusResponse status = client.Status("").value_or(v1::GetStatusResponse());
  for (const v1::NodeStatus& node : status.nodes())
    slots += node.state() == "ready" ? node.slots() : 0;
  const BatchSizes sizes = BatchSizes::Of(spec);
  const int most = spec.workers().max();
  std::optional<std::string> advice = sizes.Advise(std::min(slots, most));
  if (!advice) advice = sizes.Advise(most);
  if (advice) std::cerr << "lockstep: " << *advice << '\n';
}

}  // namespace

absl::StatusOr<int> SubmitCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::JobSpec spec, LoadJob(arguments, Destination::kCluster));
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments.coordinator));
  std::optional<v1::Code> code;
  if (spec.has_code()) {
    ASSIGN_OR_RETURN(code, PackCode(spec));
  }
  ASSIGN_OR_RETURN(const std::string job, client->Submit(spec, arguments.fresh, std::move(code)));
  std::cout << job << '\n';
  AdviseOnSizes(spec, *client);
  return 0;
}

absl::StatusOr<int> StatusCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments.coordinator));
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client->Status(arguments.job));
  if (arguments.job.empty()) {
    std::cout << (arguments.json ? ToJson(status) + "\n" : FormatCluster(status));
    return 0;
  }
  for (const v1::JobStatus& job : status.jobs()) {
    std::cout << (arguments.json ? ToJson(job) + "\n" : FormatJob(job));
  }
  return 0;
}

absl::StatusOr<int> WatchCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments.coordinator));
  Display display(arguments.json, /*with_logs=*/false);
  v1::JobState state = v1::JOB_STATE_UNSPECIFIED;
  RETURN_IF_ERROR(client->ReadEvents(arguments.job, arguments.since, /*follow=*/true,
                                     [&](const v1::ReadEventsResponse& page) {
                                       display.Show(page);
                                       state = page.final_state();
                                     }));
  if (state == v1::JOB_STATE_SUCCEEDED) return 0;
  return display.Blame("the job has ended as " + StateName(state));
}

absl::StatusOr<int> EventsCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments.coordinator));
  RETURN_IF_ERROR(client->ReadEvents(
      arguments.job, 0, arguments.follow, [&](const v1::ReadEventsResponse& page) {
        for (const v1::Event& event : page.events()) {
          // Those tell how training goes, not what happened to the job.
          if (event.has_step() || event.has_epoch() || event.has_eval() || event.has_checkpoint() ||
              event.has_metrics()) {
            continue;
          }
          if (arguments.json) {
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

absl::StatusOr<int> ProfileCommand(const Arguments& arguments) {
  const std::string& trace = arguments.output;
  if (std::error_code ignored; !arguments.force && std::filesystem::exists(trace, ignored)) {
    return BadInput(trace, " exists; pass --force to replace it");
  }
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments.coordinator));
  ASSIGN_OR_RETURN(const v1::ProfileJobResponse timelines, client->Profile(arguments.job));
  ASSIGN_OR_RETURN(const Profile profile, Profile::Of(timelines, arguments.steps));
  std::cout << (arguments.json ? profile.Json() : FormatProfile(profile));
  if (!trace.empty()) RETURN_IF_ERROR(WriteFile(trace, profile.Trace()));
  return 0;
}

absl::StatusOr<int> ScaleCommand(const Arguments& arguments) {
  if (!arguments.min && !arguments.max) return BadInput("scale needs --min, --max or both");
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments.coordinator));
  ASSIGN_OR_RETURN(const auto size, client->Scale(arguments.job, arguments.min, arguments.max));
  std::cout << "job " << arguments.job << " now takes " << size.min() << " to " << size.max()
            << " slots\n";
  return 0;
}

absl::StatusOr<int> DrainCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments.coordinator));
  RETURN_IF_ERROR(client->Drain(arguments.node, arguments.undo));
  std::cout << "node " << arguments.node
            << (arguments.undo ? " takes trainers again\n" : " is draining\n");
  return 0;
}

absl::StatusOr<int> LogsCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments.coordinator));
  RETURN_IF_ERROR(
      client->ReadLogs(arguments.job, arguments.follow, [&](const v1::ReadLogsResponse& page) {
        for (const v1::LogLine& line : page.lines()) {
          if (arguments.rank && line.rank() != *arguments.rank) continue;
          std::cout << (arguments.json ? ToJson(line) : FormatLogLine(line)) << '\n';
        }
        std::cout << std::flush;
      }));
  return 0;
}

absl::StatusOr<int> CancelCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments.coordinator));
  ASSIGN_OR_RETURN(const std::string job, client->Cancel(arguments.job, arguments.now));
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client->Status(job));
  for (const v1::JobStatus& now : status.jobs()) {
    const bool over = now.state() != v1::JOB_STATE_RUNNING && now.state() != v1::JOB_STATE_WAITING;
    std::cout << "job " << job
              << (over ? " has ended as " + StateName(now.state()) : " is saving and stopping")
              << '\n';
  }
  return 0;
}

}  // namespace lockstep::client
