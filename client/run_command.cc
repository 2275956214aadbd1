#include <algorithm>
#include <future>

#include "client/client.h"
#include "client/commands.h"
#include "client/display.h"
#include "client/job_file.h"
#include "client/local_cluster.h"
#include "common/devices.h"
#include "common/status.h"

namespace lockstep::client {
namespace {

constexpr absl::Duration kCheckInterval = absl::Milliseconds(20);

// Sets the job's size to what it will get here, and returns the slots for that and its spares.
absl::StatusOr<int> FitToMachine(v1::WorkersSpec& workers, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Devices devices, FindDevices(arguments.device));
  const int slots =
      arguments.workers.value_or(std::clamp(devices.DefaultSlots(), workers.min(), workers.max()));
  if (!devices.gpus.empty() && slots > std::ssize(devices.gpus)) {
    return BadInput(slots, " workers need a GPU each, but ", devices.gpus.size(),
                    " are visible; lower --workers, or pass --device cpu");
  }
  workers.set_min(std::min(workers.min(), slots));
  workers.set_max(slots);
  const int with_spares = slots + workers.spares();
  return devices.gpus.empty() ? with_spares : std::min(with_spares, devices.DefaultSlots());
}

template <typename Result>
bool IsReady(const std::future<Result>& future) {
  return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

absl::StatusOr<int> RunCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJob(arguments));
  SignalReader signals({SIGHUP, SIGINT, SIGTERM});
  // Ctrl-C also ends the rest of a pipeline, and the job must still be saved.
  (void)signal(SIGPIPE, SIG_IGN);
  ASSIGN_OR_RETURN(const int slots, FitToMachine(*spec.mutable_workers(), arguments));
  ASSIGN_OR_RETURN(std::unique_ptr<LocalCluster> cluster,
                   LocalCluster::Start(slots, arguments.device));
  Client client(cluster->address());
  client.StopWaiting();
  ASSIGN_OR_RETURN(const std::string job, client.Submit(spec, arguments.fresh));

  Display display(arguments.json, /*with_logs=*/true);
  const auto show = [&](const auto& page) { display.Show(page); };
  auto logs =
      std::async(std::launch::async, [&] { return client.ReadLogs(job, /*follow=*/true, show); });
  auto events = std::async(std::launch::async,
                           [&] { return client.ReadEvents(job, 0, /*follow=*/true, show); });

  std::optional<int> stopped_by;
  absl::Status health;
  while (health.ok() && !(IsReady(events) && IsReady(logs))) {
    std::optional<int> received = signals.Next(kCheckInterval);
    if (!received && !stopped_by && display.reader_gone()) received = SIGPIPE;
    // Only a second Ctrl-C gives up the save: supervisors often send the other signals twice.
    if (received && (!stopped_by || *received == SIGINT)) {
      if (!stopped_by) {
        display.Note("lockstep: saving and stopping; Ctrl-C again stops without saving");
      }
      health = client.Cancel(job, /*now=*/stopped_by.has_value()).status();
      stopped_by = received;
    }
    health.Update(cluster->Check());
  }
  health.Update(cluster->Check());
  cluster.reset();  // This ends the two readers if they are still at work.
  RETURN_IF_ERROR(health);
  RETURN_IF_ERROR(events.get());

  const v1::FinishedEvent outcome = display.outcome().value_or(v1::FinishedEvent());
  if (outcome.state() == v1::JOB_STATE_SUCCEEDED) return 0;
  if (outcome.state() == v1::JOB_STATE_CANCELLED && stopped_by) return 128 + *stopped_by;
  return display.Blame("the job was cancelled");
}

}  // namespace lockstep::client
