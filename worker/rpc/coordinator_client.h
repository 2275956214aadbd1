#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/time/clock.h>

#include "common/base/ids.h"
#include "lockstep/v1/trainer.pb.h"
#include "worker/collective/store.h"
#include "worker/protocol/reporter.h"
#include "worker/runtime/activity.h"

namespace lockstep::engine {

// A trainer's connection to the coordinator. It sends the heartbeats and reconnects by itself, and
// only ReadEvents() and the Await... methods ever wait. It is thread-safe.
class CoordinatorClient : public Reporter {
 public:
  using Orders = std::shared_ptr<const v1::TrainerOrders>;
  using Listener = std::function<void(const v1::TrainerOrders&)>;

  // Returns the newest orders, which are empty until the coordinator has answered.
  virtual Orders orders() const = 0;
  // Returns the newest orders once they are others than `seen`, or the deadline has passed.
  virtual Orders AwaitNewer(const Orders& seen, absl::Time deadline) = 0;
  // `listener` sees all later orders, on any thread, before orders() gives them. It must not block.
  // Once this returns, the previous listener is no longer running.
  virtual void Listen(Listener listener) = 0;
  virtual bool connected() const = 0;
  virtual const JobId& job() const = 0;

  // Returns a page of the job's events after `since`. It fails within seconds if the coordinator is
  // away. A program without a worker keeps only the events after its status's `tracked_seq`.
  virtual absl::StatusOr<std::vector<v1::Event>> ReadEvents(int64_t since) = 0;

  // Returns the key-value store through which the members of a generation find each other.
  virtual std::shared_ptr<collective::Store> OpenStore(int64_t generation) = 0;
  // Returns the IP address at which this trainer's peers can reach it.
  virtual const std::string& address() const = 0;

  // Returns the first orders that satisfy `wanted`, or the newest ones at the deadline.
  Orders Await(absl::FunctionRef<bool(const v1::TrainerOrders&)> wanted,
               absl::Time deadline = absl::InfiniteFuture()) {
    Orders newest = orders();
    while (!wanted(*newest) && absl::Now() < deadline) newest = AwaitNewer(newest, deadline);
    return newest;
  }

  // Gives the newest orders to `decide`, a method of a protocol, until it says something other than
  // to wait. Returns that action, and the orders that led to it.
  template <typename Decide>
  auto AwaitAction(Decide decide) {
    Orders newest = orders();
    auto action = decide(*newest);
    using Action = decltype(action);
    if (action == Action::kWait) BeginActivity(v1::ACTIVITY_WAITING);
    while (action == Action::kWait) {
      newest = AwaitNewer(newest, absl::InfiniteFuture());
      action = decide(*newest);
    }
    return std::pair(action, std::move(newest));
  }
};

// Whether a worker started this process. Its environment then names the job and the coordinator.
bool HasWorker();

// Connects as the trainer that the environment names. `on_end` is called, on the connection's
// thread, with OK once the trainer is dismissed, or with the error if the coordinator refuses it.
absl::StatusOr<std::unique_ptr<CoordinatorClient>> Connect(
    const v1::Definition& definition, std::function<void(const absl::Status&)> on_end);

// What a program without a worker says about itself.
struct Program {
  // The name of its checkpoint folder comes from this.
  std::string name;
  // This is called now and then while the program waits. It may throw, as on Ctrl-C.
  std::function<void()> on_idle = [] {};
};

// Makes this process the one trainer of a new job, whose coordinator lives within it.
absl::StatusOr<std::unique_ptr<CoordinatorClient>> CoordinateAlone(const v1::Definition& definition,
                                                                   Program program);

// Why this trainer is about to end. The fields are those of v1::ReportFailureRequest.
struct Failure {
  std::string message;
  std::string traceback;
  bool permanent = false;
};

// Sends the failure in a call of its own, so it works before Connect() too. It does nothing without
// a worker, and prints the message if that cannot be delivered.
void ReportFailure(const Failure& failure);

}  // namespace lockstep::engine
