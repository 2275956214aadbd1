// The commands that talk to a running coordinator.

#include <algorithm>
#include <filesystem>
#include <iostream>

#include <absl/strings/str_join.h>
#include <absl/time/clock.h>
#include <nlohmann/json.hpp>

#include "client/cluster/client.h"
#include "client/commands/commands.h"
#include "client/job/job_file.h"
#include "client/job/pack.h"
#include "client/output/display.h"
#include "client/output/json.h"
#include "client/output/tables.h"
#include "client/output/tensorboard.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/batch_sizes.h"
#include "common/job/job_spec.h"
#include "common/os/files.h"

namespace lockstep::client {
namespace {

// A command's sizes are not known yet, so the coordinator does this for those.
void AdviseOnSizes(v1::JobSpec spec, const v1::GetStatusResponse& status) {
  if (!spec.command().empty() || CompleteJobSpec(spec)) return;
  int slots = 0;
  for (const v1::NodeStatus& node : status.nodes())
    slots += node.state() == "ready" ? node.slots() : 0;
  const BatchSizes sizes = BatchSizes::Of(spec);
  const int most = spec.workers().max();
  std::optional<std::string> advice = sizes.Advise(std::min(slots, most));
  if (!advice) advice = sizes.Advise(most);
  if (advice) std::cerr << "lockstep: " << *advice << '\n';
}

constexpr absl::Duration kWaitInterval = absl::Milliseconds(100);

// Prints what a command has done, in the form that was asked for.
int Report(const Arguments& arguments, const nlohmann::ordered_json& json,
           const std::string& line) {
  std::cout << (arguments.json ? Dump(json) : Printable(line)) << '\n';
  return 0;
}

absl::StatusOr<v1::GetStatusResponse> FetchStatus(const Arguments& arguments, bool brief) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments));
  ASSIGN_OR_RETURN(v1::GetStatusResponse status, client->Status(arguments.job, brief));
  if (status.has_warning())
    std::cerr << "lockstep: warning: " << Printable(status.warning()) << '\n';
  return status;
}

// `doing` is what the job does unless it is paused or has ended.
absl::StatusOr<int> ReportState(const Arguments& arguments, Client& client, const std::string& job,
                                const char* doing) {
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client.Status(job, /*brief=*/true));
  if (status.jobs().empty())
    return absl::InternalError("the coordinator did not describe job " + job);
  const v1::JobState state = status.jobs(0).state();
  std::string line =
      absl::StrCat("job ", job, " is ", state == v1::JOB_STATE_PAUSED ? "paused" : doing);
  if (HasEnded(state)) line = absl::StrCat("job ", job, " has ended as ", StateName(state));
  return Report(arguments, {{"job", job}, {"state", StateName(state)}}, line);
}

template <typename Rows>
std::string JsonList(const char* name, const Rows& rows) {
  return absl::StrCat(
      "{\"", name, "\":[",
      absl::StrJoin(rows, ",", [](std::string* text, const auto& row) { *text += ToJson(row); }),
      "]}\n");
}

}  // namespace

absl::StatusOr<int> SubmitCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::JobSpec spec, LoadJob(arguments, Destination::kCluster));
  ASSIGN_OR_RETURN(const Address address, Address::Parse(arguments.coordinator));
  ASSIGN_OR_RETURN(const Credentials credentials,
                   Credentials::Find(address, arguments.credentials));
  Client client(address, credentials);
  v1::SubmitJobRequest request;
  *request.mutable_spec() = spec;
  request.set_fresh(arguments.fresh);
  request.set_request_id(ValidUtf8(arguments.request_id));
  if (spec.has_code()) {
    ASSIGN_OR_RETURN(PackedCode packed, PackCode(spec, credentials));
    *request.mutable_code() = std::move(packed.code);
    for (const std::string& warning : packed.warnings)
      std::cerr << "lockstep: warning: " << Printable(warning) << '\n';
  }
  ASSIGN_OR_RETURN(const v1::GetStatusResponse cluster, client.Status("", /*brief=*/true));
  ASSIGN_OR_RETURN(const std::string job, client.Submit(std::move(request)));
  AdviseOnSizes(spec, cluster);
  return Report(arguments, {{"job", job}}, job);
}

absl::StatusOr<int> ListCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status,
                   FetchStatus(arguments, /*brief=*/!arguments.json));
  std::cout << (arguments.json ? JsonList("jobs", status.jobs()) : FormatJobs(status));
  return 0;
}

absl::StatusOr<int> NodesCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status, FetchStatus(arguments, /*brief=*/true));
  std::cout << (arguments.json ? JsonList("nodes", status.nodes()) : FormatNodes(status));
  return 0;
}

absl::StatusOr<int> StatusCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status,
                   FetchStatus(arguments, /*brief=*/arguments.job.empty() && !arguments.json));
  if (arguments.job.empty()) {
    std::cout << (arguments.json ? ToJson(status) + "\n"
                                 : FormatJobs(status) + "\n" + FormatNodes(status));
    return 0;
  }
  for (const v1::JobStatus& job : status.jobs()) {
    std::cout << (arguments.json ? ToJson(job) + "\n" : FormatJob(job));
  }
  return 0;
}

absl::StatusOr<int> WatchCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments));
  ASSIGN_OR_RETURN(TensorBoard board, TensorBoard::Open(arguments.tensorboard));
  Display display(arguments.json, /*with_logs=*/false);
  v1::JobState state = v1::JOB_STATE_UNSPECIFIED;
  RETURN_IF_ERROR(client->ReadEvents(
      arguments.job, arguments.since, /*follow=*/true, [&](const v1::ReadEventsResponse& page) {
        display.Show(page);
        if (const absl::Status written = board.Write(page); !written.ok())
          display.Note(absl::StrCat("lockstep: warning: ", written.message()));
        state = page.final_state();
      }));
  if (state == v1::JOB_STATE_SUCCEEDED) return 0;
  return display.Blame("the job has ended as " + StateName(state));
}

absl::StatusOr<int> WaitCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments));
  const absl::Time deadline =
      arguments.timeout ? absl::Now() + absl::Seconds(*arguments.timeout) : absl::InfiniteFuture();
  std::optional<v1::JobStatus> job;
  for (;; absl::SleepFor(kWaitInterval)) {
    client->SetTimeout(std::max(deadline - absl::Now(), absl::Seconds(2)));
    const auto status = client->Status(job ? job->id() : arguments.job, /*brief=*/true);
    if (!status.ok() && (!job || !absl::IsUnavailable(status.status()))) return status.status();
    if (status.ok() && !status->jobs().empty()) job = status->jobs(0);
    if (!job) return absl::NotFoundError("there is no job " + arguments.job);
    const std::string state =
        absl::StrCat("job ", job->id(), HasEnded(job->state()) ? " has ended as " : " is ",
                     StateName(job->state()));
    const bool reached =
        StateName(job->state()) == (arguments.awaited == "ended" ? "succeeded" : arguments.awaited);
    if (!reached && !HasEnded(job->state()) && absl::Now() < deadline) continue;
    if (arguments.json) std::cout << ToJson(*job) << '\n';
    if (reached && !arguments.json) std::cout << state << '\n';
    if (reached) return 0;
    if (HasEnded(job->state()))
      return absl::AbortedError(
          job->has_error() ? absl::StrCat(state, ": ", Printable(job->error())) : state);
    return WithExitStatus(absl::DeadlineExceededError("time is up, and " + state), kExitTimeout);
  }
}

absl::StatusOr<int> EventsCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments));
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
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments));
  ASSIGN_OR_RETURN(const v1::ProfileJobResponse timelines, client->Profile(arguments.job));
  ASSIGN_OR_RETURN(const Profile profile, Profile::Of(timelines, arguments.steps));
  std::cout << (arguments.json ? profile.Json() : FormatProfile(profile));
  if (!trace.empty()) RETURN_IF_ERROR(WriteFile(trace, profile.Trace()));
  return 0;
}

absl::StatusOr<int> ScaleCommand(const Arguments& arguments) {
  if (!arguments.min && !arguments.max) return BadInput("scale needs --min, --max or both");
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments));
  ASSIGN_OR_RETURN(const auto size, client->Scale(arguments.job, arguments.min, arguments.max));
  return Report(
      arguments, {{"min", size.min()}, {"max", size.max()}},
      absl::StrCat("job ", arguments.job, " now takes ", size.min(), " to ", size.max(), " slots"));
}

absl::StatusOr<int> DrainCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments));
  RETURN_IF_ERROR(client->Drain(arguments.node, arguments.undo));
  return Report(arguments, {{"node", arguments.node}, {"drained", !arguments.undo}},
                absl::StrCat("node ", arguments.node,
                             arguments.undo ? " takes trainers again" : " is draining"));
}

absl::StatusOr<int> LogsCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments));
  RETURN_IF_ERROR(client->ReadLogs(arguments.job, -arguments.tail.value_or(0), arguments.follow,
                                   [&](const v1::ReadLogsResponse& page) {
                                     for (const v1::LogLine& line : page.lines()) {
                                       if (arguments.rank && line.rank() != *arguments.rank)
                                         continue;
                                       std::cout
                                           << (arguments.json ? ToJson(line) : FormatLogLine(line))
                                           << '\n';
                                     }
                                     std::cout << std::flush;
                                   }));
  return 0;
}

absl::StatusOr<int> CancelCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments));
  ASSIGN_OR_RETURN(const std::string job, client->Cancel(arguments.job, arguments.now));
  return ReportState(arguments, *client, job, "saving and stopping");
}

absl::StatusOr<int> PauseCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments));
  ASSIGN_OR_RETURN(const std::string job, client->Pause(arguments.job));
  return ReportState(arguments, *client, job, "saving and pausing");
}

absl::StatusOr<int> ResumeCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments));
  ASSIGN_OR_RETURN(const std::string job, client->Resume(arguments.job));
  return ReportState(arguments, *client, job, "no longer paused");
}

}  // namespace lockstep::client
