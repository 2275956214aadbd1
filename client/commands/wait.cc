// `lockstep wait` polls a job until the job ends or reaches a given state.

#include <algorithm>

#include <absl/time/clock.h>

#include "client/commands/commands.h"
#include "client/exit_status.h"
#include "client/output/json.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/event_text.h"

namespace lockstep::client {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(100);

struct WaitOptions {
  std::string job;
  std::string state = "succeeded";
  std::optional<double> timeout_seconds;
  bool json = false;
};

absl::StatusOr<int> WaitCommand(const WaitOptions& options, const GlobalOptions& global) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(global.connection));
  const absl::Time deadline = options.timeout_seconds
                                  ? absl::Now() + absl::Seconds(*options.timeout_seconds)
                                  : absl::InfiniteFuture();
  std::optional<v1::JobStatus> job;
  for (;; absl::SleepFor(kPollInterval)) {
    client->SetTimeout(std::max(deadline - absl::Now(), absl::Seconds(2)));
    const auto status = client->GetStatus(job ? job->id() : options.job, /*brief=*/true);
    // Once the job has been seen, the command waits out a restart of the coordinator.
    if (!status.ok() && (!job || !absl::IsUnavailable(status.status()))) return status.status();
    if (status.ok() && !status->jobs().empty()) job = status->jobs(0);
    if (!job) return absl::NotFoundError("there is no job " + options.job);
    const std::string state =
        absl::StrCat("job ", job->id(), HasEnded(job->state()) ? " has ended as " : " is ",
                     StateName(job->state()));
    const bool reached = StateName(job->state()) == options.state;
    if (!reached && !HasEnded(job->state()) && absl::Now() < deadline) continue;
    if (options.json) std::cout << ToJson(*job) << '\n';
    if (reached && !options.json) std::cout << state << '\n';
    if (reached) return 0;
    if (HasEnded(job->state()))
      return absl::AbortedError(
          job->has_error() ? absl::StrCat(state, ": ", Printable(job->error())) : state);
    return WithExitStatus(absl::DeadlineExceededError("time is up, and " + state), kExitTimeout);
  }
}

}  // namespace

void AddWaitCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("wait", "Wait for a job to end; exits 0 if it succeeds", WaitCommand);
  AddJobArgument(app, options.job);
  app.add_option("--for", options.state, "Wait for this state instead")
      ->check(CLI::IsMember({"running", "waiting", "paused"}));
  app.add_option("--timeout", options.timeout_seconds, "Give up after so many seconds")
      ->check(CLI::Range(0.0, 1e9).description(""));
  AddJsonFlag(app, options.json);
}

}  // namespace lockstep::client
