#include "worker/daemon/supervisor.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include <absl/strings/ascii.h>
#include <absl/time/clock.h>

#include "common/protocol.h"
#include "common/text.h"

namespace lockstep::daemon {
namespace {

// A trainer is only ended once the job has nothing more to gain from it, so it gets little time.
constexpr absl::Duration kTimeToExit = absl::Seconds(2);
constexpr size_t kLastWordsBytes = 500;

}  // namespace

void Supervisor::Assign(const v1::AttachWorkerResponse& orders) {
  for (auto& [trainer, child] : children_) child.assigned = false;
  for (const v1::Assignment& assignment : orders.assignments()) {
    if (assignment.slot() < 0 || assignment.slot() >= std::ssize(slots_) ||
        assignment.command().empty()) {
      continue;
    }
    Child& child = children_[assignment.trainer()];
    child.assignment = assignment;
    child.assigned = true;
  }
}

void Supervisor::Service(absl::Time now) {
  for (auto& [trainer, child] : children_) {
    scratch_.Use(child.assignment.job(), now);
    if (child.process) Watch(child, *child.process, now);
  }
  scratch_.RemoveUnused(now);
  std::erase_if(children_, [&](const auto& entry) {
    if (entry.second.assigned || entry.second.process) return false;
    uplink_.ForgetProcess(entry.first);
    return true;
  });
  for (auto& [trainer, child] : children_) {
    if (!child.process && !child.ended && SlotIsFree(child.assignment.slot())) Start(child, now);
  }
}

bool Supervisor::SlotIsFree(int slot) const {
  return std::ranges::none_of(children_, [&](const auto& entry) {
    return entry.second.process && entry.second.assignment.slot() == slot;
  });
}

void Supervisor::Start(Child& child, absl::Time now) {
  const v1::Assignment& assignment = child.assignment;
  const Slot& slot = slots_[assignment.slot()];
  ProcessOptions options{.command = {assignment.command().begin(), assignment.command().end()},
                         .environment = environment_,
                         .working_dir = assignment.working_dir(),
                         .cores = slot.cores,
                         .capture_stdout = true,
                         .capture_stderr = true};
  // The worker's own build of the built-in trainer is the one that speaks its protocol.
  if (options.command[0] == kBuiltinTrainer) options.command[0] = SiblingProgram(kBuiltinTrainer);
  options.environment[kScratchVariable] = scratch_.Use(assignment.job(), now);
  options.environment.insert(slot.environment.begin(), slot.environment.end());
  options.environment.insert(assignment.environment().begin(), assignment.environment().end());
  for (const auto& [name, value] : slot.defaults) {
    if (std::getenv(name.c_str()) == nullptr) options.environment.emplace(name, value);
  }

  v1::TrainerProcess report;
  report.set_trainer(assignment.trainer());
  if (absl::StatusOr<Process> process = Process::Start(options); process.ok()) {
    report.set_pid(child.process.emplace(*std::move(process)).pid());
  } else {
    report.mutable_end()->set_start_error(ValidUtf8(process.status().message()));
    child.ended = true;
  }
  uplink_.SetProcess(report);
}

void Supervisor::Watch(Child& child, Process& process, absl::Time now) {
  const std::optional<ProcessEnd> status = process.Poll();
  ReadOutput(child, process.out(), /*from_stderr=*/false, status.has_value());
  ReadOutput(child, process.err(), /*from_stderr=*/true, status.has_value());
  if (status) {
    v1::TrainerProcess report;
    report.set_trainer(child.assignment.trainer());
    report.set_pid(process.pid());
    v1::ProcessEnd& end = *report.mutable_end();
    end.set_exit_code(status->exit_code);
    end.set_signal(status->signal);
    end.set_last_words(ValidUtf8(child.last_words));
    uplink_.SetProcess(report);
    child.ended = true;
    child.process.reset();
  } else if (child.kill_at) {
    if (now >= *child.kill_at) process.Signal(SIGKILL);
  } else if (!child.assigned) {
    process.Signal(SIGTERM);
    process.Signal(SIGCONT);  // A stopped process would not see it.
    child.kill_at = now + kTimeToExit;
  }
}

void Supervisor::ReadOutput(Child& child, Descriptor& pipe, bool from_stderr, bool to_the_end) {
  const auto ship = [&](std::string text) {
    const std::string_view words = absl::StripAsciiWhitespace(text);
    if (from_stderr && !words.empty()) child.last_words = words.substr(0, kLastWordsBytes);
    v1::OutputLine line;
    line.set_job(child.assignment.job());
    line.set_trainer(child.assignment.trainer());
    line.set_rank(child.assignment.rank());
    line.set_time(UnixSeconds(absl::Now()));
    line.set_from_stderr(from_stderr);
    line.set_text(std::move(text));
    uplink_.AddLine(std::move(line));
  };
  LineBuffer& lines = child.lines[from_stderr ? 1 : 0];
  std::array<char, 1U << 16U> block;
  // One block at a time is fair to the other trainers. The bound at the end is the most that a pipe
  // can hold, and keeps a descendant that escaped the group from holding up the worker.
  for (int reads = to_the_end ? 16 : 1; reads > 0 && pipe.valid(); --reads) {
    const ssize_t count = read(pipe.get(), block.data(), block.size());
    if (count < 0) break;
    if (count == 0) pipe = {};
    lines.Append({block.data(), static_cast<size_t>(count)}, ship);
  }
  if (to_the_end) lines.Flush(ship);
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
