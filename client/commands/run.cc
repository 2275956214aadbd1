#include <algorithm>
#include <future>

#include <absl/strings/numbers.h>

#include "client/cluster/client.h"
#include "client/cluster/local_cluster.h"
#include "client/commands/commands.h"
#include "client/job/job_file.h"
#include "client/output/display.h"
#include "client/output/tensorboard.h"
#include "common/base/status.h"
#include "common/job/job_spec.h"
#include "common/os/devices.h"

namespace lockstep::client {
namespace {

constexpr absl::Duration kCheckInterval = absl::Milliseconds(20);

// Sets the job's size to what it will get here, and returns the slots for that and its spares.
absl::StatusOr<int> FitToMachine(v1::WorkersSpec& workers, const Arguments& arguments,
                                 const std::string& device) {
  ASSIGN_OR_RETURN(const Devices devices, FindDevices(device));
  int slots = arguments.workers.value_or(
      LargestSize(workers, std::max(devices.DefaultSlots(), workers.min())));
  if (slots == 0) slots = LargestSize(workers, workers.max());
  if (const std::string& count = arguments.nproc_per_node; !count.empty()) {
    if (!absl::SimpleAtoi(count, &slots))
      slots = count == "cpu" ? devices.usable_cores : devices.DefaultSlots();
    if (count == "gpu" && devices.gpus.empty())
      return BadInput("--nproc-per-node is gpu, but no GPU is visible");
  }
  if (!devices.gpus.empty() && slots > std::ssize(devices.gpus)) {
    return BadInput(slots, " trainers need a GPU each, but ", devices.gpus.size(),
                    " are visible; ask for fewer, or pass --device cpu");
  }
  workers.set_min(std::min(workers.min(), slots));
  workers.set_max(slots);
  if (arguments.workers || !arguments.nproc_per_node.empty()) workers.set_take_all(true);
  // There is one node.
  if (workers.has_per_node()) workers.set_per_node(slots);
  const int with_spares = slots + workers.spares();
  return devices.gpus.empty() ? with_spares : std::min(with_spares, devices.DefaultSlots());
}

bool IsReady(const std::shared_future<absl::Status>& future) {
  return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

absl::StatusOr<int> RunCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJob(arguments, Destination::kHere));
  SignalReader signals({SIGHUP, SIGINT, SIGQUIT, SIGTERM});
  // Ctrl-C also ends the rest of a pipeline, and the job must still be saved.
  (void)signal(SIGPIPE, SIG_IGN);
  // Labels choose among a cluster's nodes, and here there is one.
  spec.clear_labels();
  const std::string device =
      arguments.device == "auto" && !spec.device().empty() ? spec.device() : arguments.device;
  spec.clear_device();
  ASSIGN_OR_RETURN(const int slots, FitToMachine(*spec.mutable_workers(), arguments, device));
  ASSIGN_OR_RETURN(TensorBoard board, TensorBoard::Open(arguments.tensorboard));
  ASSIGN_OR_RETURN(std::unique_ptr<LocalCluster> cluster, LocalCluster::Start(slots, device));
  Client client(cluster->address(), {.token = cluster->token()});
  client.StopWaiting();
  v1::SubmitJobRequest request;
  *request.mutable_spec() = std::move(spec);
  request.set_fresh(arguments.fresh);
  ASSIGN_OR_RETURN(const std::string job, client.Submit(std::move(request)));

  Display display(arguments.json, /*with_logs=*/true);
  const std::shared_future<absl::Status> logs = std::async(std::launch::async, [&] {
    return client.ReadLogs(job, 0, /*follow=*/true, [&](const auto& page) { display.Show(page); });
  });
  const std::shared_future<absl::Status> events = std::async(std::launch::async, [&, logs] {
    return client.ReadEvents(job, 0, /*follow=*/true, [&](const auto& page) {
      // The outcome is the last word.
      if (page.final_state() != v1::JOB_STATE_UNSPECIFIED) logs.wait();
      display.Show(page);
      if (const absl::Status written = board.Write(page); !written.ok())
        display.Note(absl::StrCat("lockstep: warning: ", written.message()));
    });
  });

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
      health = client.Cancel(job, /*now=*/stopped_by.has_value(), *received).status();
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
