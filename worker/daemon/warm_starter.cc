#include "worker/daemon/warm_starter.h"

#include <cstdlib>
#include <utility>

#include <absl/log/log.h>

#include "common/base/status.h"
#include "common/net/protocol.h"
#include "worker/daemon/python_launcher.h"

namespace lockstep::daemon {
namespace {

// A template outlasts the time for which a job that has lost a node keeps its slots.
constexpr absl::Duration kKeepTemplate = absl::Seconds(70);
// A library's import may wait for something that only the script's own processes would do.
constexpr absl::Duration kTimeToImport = absl::Minutes(5);

bool IsWarmStartOff() {
  const char* setting = std::getenv(kWarmStartVariable);
  return setting != nullptr && std::string_view(setting) == "0";
}

}  // namespace

bool WarmStarter::MarkUsed(const std::string& job, absl::Time now) {
  const auto found = jobs_.find(job);
  if (found != jobs_.end()) found->second.last_used = now;
  return found != jobs_.end();
}

void WarmStarter::Prepare(const v1::Assignment& assignment, const ProcessOptions& options,
                          absl::Time now) {
  if (MarkUsed(assignment.job(), now)) return;
  Entry& entry = jobs_[assignment.job()];
  entry.started = entry.last_used = now;
  if (IsWarmStartOff()) return;
  // If the template cannot be started, then neither can the script, whose error is the clearer.
  absl::StatusOr<TemplateProcess> process = TemplateProcess::Start(options, assignment.snapshots());
  if (process.ok()) entry.process.emplace(*std::move(process));
}

absl::StatusOr<std::optional<Process>> WarmStarter::Start(
    const v1::Assignment& assignment, ProcessOptions options, absl::Time now,
    absl::FunctionRef<void(std::string)> explain) {
  Prepare(assignment, options, now);
  Entry& entry = jobs_.at(assignment.job());
  if (entry.process) {
    if (!entry.process->ready()) return std::nullopt;
    absl::StatusOr<Process> fork = entry.process->Fork(options);
    if (fork.ok()) return *std::move(fork);
    explain(std::string(fork.status().message()));
    jobs_.erase(assignment.job());
  } else if (!entry.failure.empty()) {
    explain(std::exchange(entry.failure, ""));
  }
  if (assignment.snapshots()) {
    std::optional<std::vector<std::string>> command =
        ThroughLauncher(options.command, {"--snapshots"});
    if (!command) return BadInput("snapshots need Lockstep's Python package beside the worker");
    options.command = *std::move(command);
  }
  return Process::Start(options);
}

void WarmStarter::Service(absl::Time now) {
  std::erase_if(jobs_, [&](auto& item) { return now > item.second.last_used + kKeepTemplate; });
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    const auto item = next++;
    Entry& entry = item->second;
    if (!entry.process) continue;
    absl::Status status = entry.process->Service();
    if (!entry.process->ready() && now > entry.started + kTimeToImport)
      status.Update(absl::DeadlineExceededError("its imports take too long"));
    if (status.ok()) continue;
    VLOG(1) << "job " << item->first << " has no template: " << status;
    // A template that has worked is worth another try.
    if (entry.process->ready()) {
      jobs_.erase(item);
      continue;
    }
    entry.process.reset();
    entry.failure = status.message();
  }
}

std::vector<int> WarmStarter::Descriptors() const {
  std::vector<int> descriptors;
  for (const auto& [job, entry] : jobs_) {
    if (entry.process) descriptors.push_back(entry.process->fd());
  }
  return descriptors;
}

}  // namespace lockstep::daemon
