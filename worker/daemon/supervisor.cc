#include "worker/daemon/supervisor.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include <absl/time/clock.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/address.h"
#include "common/net/protocol.h"
#include "worker/daemon/launch.h"

namespace lockstep::daemon {
namespace {

// A trainer is only dropped once the job has nothing more to gain from it, so it gets little time.
constexpr absl::Duration kTimeToExit = absl::Seconds(2);
constexpr absl::Duration kTimeBetweenBars = absl::Seconds(5);
// An unfinished line is taken for a prompt once its process has printed nothing for this long.
constexpr absl::Duration kSilenceAfterPrompt = absl::Milliseconds(300);
// A node that is going down may signal a script just before its worker. The script's end then is
// neither its success nor its failure.
constexpr absl::Duration kTimeToGoDown = absl::Milliseconds(190);
// A wheel's launcher exits with this, as a shell would, when the built-in trainer cannot run.
constexpr int kCannotExecute = 126;

bool MayBeShutdown(const ProcessEnd& end) {
  // A shell gives 128 and its child's signal as its status.
  const int signal = end.signal != 0 ? end.signal : end.exit_code - 128;
  return end.clean() || signal == SIGTERM || signal == SIGKILL;
}

}  // namespace

void Supervisor::ShareStdin() {
  shares_stdin_ = true;
  struct stat input{};
  shows_prompts_ =
      isatty(STDIN_FILENO) != 0 ||
      (fstat(STDIN_FILENO, &input) == 0 && (S_ISFIFO(input.st_mode) || S_ISSOCK(input.st_mode)));
}

void Supervisor::Assign(const v1::AttachWorkerResponse& orders) {
  for (auto& [trainer, child] : children_) child.assigned = false;
  const auto exists = [&](int slot) { return slot >= 0 && slot < std::ssize(slots_); };
  for (const v1::Assignment& assignment : orders.assignments()) {
    if (!exists(assignment.slot()) || !std::ranges::all_of(assignment.local_slots(), exists) ||
        assignment.command().empty()) {
      continue;
    }
    Child& child = children_[assignment.trainer()];
    child.assignment = assignment;
    child.report.set_trainer(assignment.trainer());
    child.assigned = true;
  }
}

void Supervisor::Renew(int64_t lease_end) {
  for (auto& [trainer, child] : children_) {
    const int64_t end = child.assignment.needs_lease() ? lease_end : kEndlessLease;
    if (child.assigned && std::exchange(child.lease_end, end) != end) TellWatchdog(child);
  }
}

void Supervisor::TellWatchdog(const Child& child) const {
  if (watchdog_ != nullptr && child.process && !child.report_at)
    watchdog_->Renew(child.assignment.trainer(), child.process->pid(), child.lease_end);
}

void Supervisor::Service(absl::Time now) {
  for (auto& [trainer, child] : children_) {
    folders_.Keep(child.assignment.job(), now);
    if (child.process) Watch(child, *child.process, now);
  }
  folders_.RemoveUnused(now);
  std::erase_if(children_, [&](const auto& entry) {
    if (entry.second.assigned || entry.second.process) return false;
    uplink_.ForgetProcess(entry.first);
    return true;
  });
  for (auto& [trainer, child] : children_) {
    if (!child.process && !child.report.has_end()) Start(child);
  }
}

bool Supervisor::SlotIsFree(int slot) const {
  return std::ranges::none_of(children_, [&](const auto& entry) {
    return entry.second.process && entry.second.assignment.slot() == slot;
  });
}

void Supervisor::Start(Child& child) {
  if (child.assignment.stop_signal() != 0) {
    child.report.mutable_end()->set_stopped(true);
  } else if (!SlotIsFree(child.assignment.slot()) || LeaseClock() >= child.lease_end) {
    return;
  } else if (const absl::Status status = Launch(child); !status.ok()) {
    child.report.mutable_end()->set_start_error(ValidUtf8(status.message()));
  }
  if (child.process || child.report.has_end()) uplink_.SetProcess(child.report);
}

absl::Status Supervisor::Launch(Child& child) {
  const v1::Assignment& assignment = child.assignment;
  ASSIGN_OR_RETURN(const std::filesystem::path scratch, folders_.Scratch(assignment.job()));
  ProcessOptions options = LaunchOptions(assignment, slots_, scratch);
  options.share_stdin = shares_stdin_;
  if (assignment.has_code()) {
    ASSIGN_OR_RETURN(const CodeCopy* code, folders_.Code(assignment.job()));
    if (code == nullptr) return absl::OkStatus();
    options.working_dir = code->path();
  }
  // The trainer gets its job's token in place of the worker's.
  ASSIGN_OR_RETURN(options.environment[kCredentialsVariable],
                   folders_.CredentialsFolder(assignment.job(), assignment.token()));
  options.environment[kTokenVariable] = "";
  options.environment[kCoordinatorVariable] = coordinator_;
  options.environment[kAddressVariable] = address_;
  if (assignment.hosts_store()) {
    Address master{address_, assignment.master_port()};
    ASSIGN_OR_RETURN(child.reservation, Reserve(master));
    options.environment["MASTER_ADDR"] = master.host;
    options.environment["MASTER_PORT"] = absl::StrCat(master.port);
    child.report.set_master_address(master.host);
    child.report.set_master_port(master.port);
  }
  ASSIGN_OR_RETURN(Process process, Process::Start(options));
  child.report.set_pid(child.process.emplace(std::move(process)).pid());
  TellWatchdog(child);
  return absl::OkStatus();
}

void Supervisor::Watch(Child& child, Process& process, absl::Time now) {
  ReadOutput(child, process.out(), /*from_stderr=*/false, /*to_the_end=*/false);
  ReadOutput(child, process.err(), /*from_stderr=*/true, /*to_the_end=*/false);
  // A shell around a script dies at once, and the script must still get its time.
  const bool lingers =
      child.kill_at && now < *child.kill_at && (process.out().valid() || process.err().valid());
  if (const std::optional<ProcessEnd> status = lingers ? std::nullopt : process.Poll()) {
    ReadOutput(child, process.out(), /*from_stderr=*/false, /*to_the_end=*/true);
    ReadOutput(child, process.err(), /*from_stderr=*/true, /*to_the_end=*/true);
    if (watchdog_ != nullptr && !child.report_at) watchdog_->Forget(child.assignment.trainer());
    const bool doubtful =
        !child.assignment.local_slots().empty() && !child.kill_at && MayBeShutdown(*status);
    child.report_at = child.report_at.value_or(doubtful ? now + kTimeToGoDown : now);
    if (now >= *child.report_at) ReportEnd(child, *status, now);
    return;
  }
  if (Address master{address_, child.report.master_port()};
      child.assignment.hosts_store() && !child.report.listening() && !Reserve(master).ok()) {
    child.report.set_listening(true);
    uplink_.SetProcess(child.report);
  }

  const bool paused = LeaseClock() >= child.lease_end;
  if (paused && !child.paused) {
    Ship(child,
         "lockstep: this process is paused, since its worker has no answer from the coordinator",
         /*from_stderr=*/true);
  }
  child.paused = paused;

  if (child.assigned && child.assignment.stop_signal() == 0) return;
  // Its replacement may be running, so it gets no time to save over that one's files.
  if (paused && !child.assigned) child.kill_at = now;
  if (!child.kill_at) {
    process.Signal(child.assigned ? child.assignment.stop_signal() : SIGTERM);
    if (!paused) process.Signal(SIGCONT);  // A stopped process would not see it.
  }
  const absl::Duration grace =
      child.assigned ? absl::Seconds(child.assignment.grace()) : kTimeToExit;
  child.kill_at = std::min(now + grace, child.kill_at.value_or(absl::InfiniteFuture()));
  if (now >= *child.kill_at) process.Signal(SIGKILL);
}

void Supervisor::ReportEnd(Child& child, const ProcessEnd& status, absl::Time now) {
  child.process.reset();
  child.reservation = {};
  const std::string& job = child.assignment.job();
  const bool last_here = std::ranges::none_of(children_, [&](const auto& entry) {
    return entry.second.process && entry.second.assignment.job() == job;
  });
  if (last_here && child.assignment.has_code()) {
    if (const CodeCopy* code = folders_.Code(job).value_or(nullptr);
        code != nullptr && code->HasResults()) {
      Ship(child,
           "lockstep: the job has written into this node's copy of its code, which is kept: " +
               code->path().string(),
           /*from_stderr=*/true);
    }
  }
  v1::ProcessEnd& end = *child.report.mutable_end();
  end.set_exit_code(status.exit_code);
  end.set_signal(status.signal);
  end.set_stopped(child.kill_at || (draining_ && !child.assignment.local_slots().empty()));
  child.last_words.Tell(end, now);
  if (status.exit_code == kCannotExecute && child.assignment.command(0) == kBuiltinTrainer) {
    end.set_start_error(end.last_words());
  }
  uplink_.SetProcess(child.report);
}

void Supervisor::Ship(const Child& child, std::string text, bool from_stderr) {
  v1::OutputLine line;
  line.set_job(child.assignment.job());
  line.set_trainer(child.assignment.trainer());
  line.set_rank(child.assignment.rank());
  line.set_time(UnixSeconds(absl::Now()));
  line.set_from_stderr(from_stderr);
  line.set_text(std::move(text));
  uplink_.AddLine(std::move(line));
}

void Supervisor::ReadOutput(Child& child, Descriptor& pipe, bool from_stderr, bool to_the_end) {
  const auto ship = [&](std::string text) {
    // What a process says once it has been told to stop explains nothing.
    if (from_stderr && !child.kill_at) child.last_words.Hear(text, absl::Now());
    Ship(child, std::move(text), from_stderr);
  };
  LineBuffer& lines = child.lines[from_stderr ? 1 : 0];
  std::array<char, 1U << 16U> block;
  // One block at a time is fair to the other trainers. The bound at the end is the most that a pipe
  // can hold, and keeps a descendant that escaped the group from holding up the worker.
  for (int reads = to_the_end ? 16 : 1; reads > 0 && pipe.valid(); --reads) {
    const ssize_t count = read(pipe.get(), block.data(), block.size());
    if (count < 0) break;
    if (count == 0) pipe = {};
    child.last_output_at = absl::Now();
    lines.Append({block.data(), static_cast<size_t>(count)}, ship);
  }
  const bool show_bar = lines.redrawing() && absl::Now() > child.bar_shown_at + kTimeBetweenBars;
  if (show_bar) child.bar_shown_at = absl::Now();
  const bool show_prompt = shows_prompts_ && !lines.redrawing() &&
                           absl::Now() > child.last_output_at + kSilenceAfterPrompt;
  if (to_the_end || show_bar || show_prompt) lines.Flush(ship);
}

std::vector<int> Supervisor::Pipes() {
  std::vector<int> pipes;
  for (auto& [trainer, child] : children_) {
    if (!child.process) continue;
    for (const Descriptor* pipe : {&child.process->out(), &child.process->err()}) {
      if (pipe->valid()) pipes.push_back(pipe->get());
    }
  }
  return pipes;
}

}  // namespace lockstep::daemon
