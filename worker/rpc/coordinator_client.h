#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "lockstep/v1/trainer.pb.h"
#include "worker/collective/store.h"

namespace lockstep::engine {

// The engine's line to the coordinator. It keeps up the heartbeat and reconnects by itself, and
// only Await() ever waits. When the trainer is dismissed, it ends the process. Thread-safe.
class CoordinatorClient {
 public:
  using Orders = std::shared_ptr<const v1::TrainerOrders>;
  using Listener = std::function<void(const v1::TrainerOrders&)>;

  virtual ~CoordinatorClient() = default;

  // Changes the status and sends it.
  virtual void Update(absl::FunctionRef<void(v1::TrainerStatus&)> change) = 0;
  // Keeps a step or skipped event until the coordinator has recorded that step. The leader sends it
  // soon; any other trainer only once it leaves PHASE_TRAINING.
  virtual void ReportStep(v1::Event step) = 0;
  // Keeps a call of `log` until the coordinator has recorded it. Only the leader sends it.
  virtual void ReportLog(v1::LogCall call) = 0;

  virtual Orders orders() const = 0;
  // The first orders that satisfy `wanted`, which must depend on nothing else that changes.
  virtual Orders Await(absl::FunctionRef<bool(const v1::TrainerOrders&)> wanted) = 0;
  // `listener` sees all later orders, on any thread, before Await() does. It must not block.
  // Once this returns, the previous listener is no longer running.
  virtual void Listen(Listener listener) = 0;
  virtual bool connected() const = 0;

  virtual std::shared_ptr<collective::Store> OpenStore(int64_t generation) = 0;
  // The IP address that this trainer's peers can reach.
  virtual const std::string& address() const = 0;
};

// Says that the training thread begins `activity`. The next heartbeat carries that, and a trainer
// whose beats stop is taken to hang. The latest beats also make up its timeline.
void Beat(v1::Activity activity);
// The beats that follow belong to this step.
void NoteStep(int64_t step);
// The device went on computing for this long after the last beat, so the timeline moves that beat.
void NoteDeviceLag(absl::Duration lag);
// See Pulse.
void NoteShare(int64_t micro_batches, double speed);
// A generation begins, to which the timeline so far does not belong.
void ClearTimeline();

// See ReportFailureRequest.
struct Failure {
  std::string message;
  std::string traceback;
  bool permanent = false;
};

// What a program without a worker says about itself.
struct Program {
  // Names its checkpoint folder.
  std::string name;
  // Called now and then while it waits. It may throw, as on Ctrl-C.
  std::function<void()> on_idle = [] {};
};

// worker/link defines Beat() and the rest.

// Whether a worker started this process. Its environment then names the coordinator.
bool HasWorker();
absl::StatusOr<std::unique_ptr<CoordinatorClient>> Connect(const v1::Definition& definition);
// Makes this process the one trainer of a new job, whose coordinator lives within it.
absl::StatusOr<std::unique_ptr<CoordinatorClient>> CoordinateAlone(const v1::Definition& definition,
                                                                   Program program);

// Does nothing without a worker, and prints the message if it cannot be delivered.
void ReportFailure(const Failure& failure);

}  // namespace lockstep::engine
