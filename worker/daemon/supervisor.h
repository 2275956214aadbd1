#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "common/os/process.h"
#include "worker/daemon/coordinator_connection.h"
#include "worker/daemon/job_folders.h"
#include "worker/daemon/lease_watchdog.h"
#include "worker/daemon/line_buffer.h"
#include "worker/daemon/slots.h"
#include "worker/daemon/stderr_tail.h"

namespace lockstep::daemon {

// Makes the trainers that run on this node the ones that the coordinator assigned, and reports
// their output and their ends. Its children die with the thread that calls it.
class Supervisor {
 public:
  // `uplink` and `watchdog` must outlive the supervisor. Its trainers reach the coordinator with
  // `tls`. Without a watchdog, nothing pauses them.
  Supervisor(std::vector<Slot> slots, CoordinatorConnection& uplink, TlsFiles tls = {},
             const Watchdog* watchdog = nullptr)
      : slots_(std::move(slots)),
        uplink_(uplink),
        watchdog_(watchdog),
        folders_(uplink, std::move(tls)) {}

  // Where the trainers that start from now on find the coordinator, and their peers find them.
  void SetAddresses(std::string coordinator, std::string own) {
    coordinator_ = std::move(coordinator);
    address_ = std::move(own);
  }
  // Lets the trainers read this process's standard input, as a debugger in them needs to.
  void ShareStdin();
  void Assign(const v1::AttachWorkerResponse& orders);
  // Gives the assigned trainers the lease that goes with the last orders.
  void Renew(int64_t lease_end);
  // The node is going down, so whatever ends from now on may not have ended by itself.
  void Drain() { draining_ = true; }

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
    int64_t lease_end = kEndlessLease;
    bool paused = false;
    // What the coordinator has been told.
    v1::TrainerProcess report;
    std::optional<Process> process;
    std::optional<absl::Time> kill_at;
    std::optional<absl::Time> report_at;
    // For standard output and standard error.
    std::array<LineBuffer, 2> lines;
    StderrTail last_words;
    absl::Time bar_shown_at;
    absl::Time last_output_at;
    // Holds the port on which a gang's rank 0 is to listen.
    Descriptor reservation;
  };

  bool SlotIsFree(int slot) const;
  void Start(Child& child);
  // Starts nothing while the job's code is on its way.
  absl::Status Launch(Child& child);
  void TellWatchdog(const Child& child) const;
  void Watch(Child& child, Process& process, absl::Time now);
  void ReportEnd(Child& child, const ProcessEnd& status, absl::Time now);
  void Ship(const Child& child, std::string text, bool from_stderr);
  void ReadOutput(Child& child, Descriptor& pipe, bool from_stderr, bool to_the_end);

  const std::vector<Slot> slots_;
  CoordinatorConnection& uplink_;
  const Watchdog* const watchdog_;
  bool draining_ = false;
  bool shares_stdin_ = false;
  // Whoever writes to the standard input may be waiting for a prompt.
  bool shows_prompts_ = false;
  std::string coordinator_;
  std::string address_ = "127.0.0.1";
  JobFolders folders_;
  // By the trainer's id.
  std::map<std::string, Child> children_;
};

}  // namespace lockstep::daemon
