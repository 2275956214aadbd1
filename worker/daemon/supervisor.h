#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "common/process.h"
#include "worker/daemon/line_buffer.h"
#include "worker/daemon/scratch.h"
#include "worker/daemon/slots.h"
#include "worker/daemon/uplink.h"

namespace lockstep::daemon {

// Makes the trainers that run on this node the ones that the coordinator assigned, and reports
// their output and their ends. Its children die with the thread that calls it.
class Supervisor {
 public:
  // `uplink` must outlive the supervisor.
  Supervisor(std::vector<Slot> slots, Uplink& uplink) : slots_(std::move(slots)), uplink_(uplink) {}

  // Added to the environment of every trainer that starts from now on.
  void SetEnvironment(std::map<std::string, std::string> environment) {
    environment_ = std::move(environment);
  }
  void Assign(const v1::AttachWorkerResponse& orders);

  // Does whatever is due, without blocking. Call it when a pipe is readable or a child has ended,
  // and a few times a second.
  void Service(absl::Time now);
  std::vector<int> Pipes();

  // Whether no trainer runs, and the coordinator knows that.
  bool idle() const { return children_.empty(); }

 private:
  struct Child {
    v1::Assignment assignment;
    bool assigned = true;
    bool ended = false;
    std::optional<Process> process;
    std::optional<absl::Time> kill_at;
    // For standard output and standard error.
    std::array<LineBuffer, 2> lines;
    std::string last_words;
  };

  bool SlotIsFree(int slot) const;
  void Start(Child& child, absl::Time now);
  void Watch(Child& child, Process& process, absl::Time now);
  void ReadOutput(Child& child, Descriptor& pipe, bool from_stderr, bool to_the_end);

  const std::vector<Slot> slots_;
  Uplink& uplink_;
  std::map<std::string, std::string> environment_;
  Scratch scratch_;
  // By the trainer's id.
  std::map<std::string, Child> children_;
};

}  // namespace lockstep::daemon
