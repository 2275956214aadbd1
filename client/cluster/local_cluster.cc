#include "client/cluster/local_cluster.h"

#include <unistd.h>

#include <absl/log/log.h>
#include <absl/strings/strip.h>

#include "common/base/status.h"
#include "common/net/credentials.h"
#include "common/net/protocol.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kStartTimeout = absl::Seconds(60);
constexpr absl::Duration kStopTimeout = absl::Seconds(5);

// Reads the line in which the coordinator announces the port that it was given.
absl::StatusOr<Address> ReadAddress(int pipe) {
  std::string line;
  for (char byte = 0; AwaitReadable(pipe, kStartTimeout) && read(pipe, &byte, 1) == 1;
       line += byte) {
    if (byte == '\n') return Address::Parse(absl::StripPrefix(line, "listening on "));
  }
  return absl::UnavailableError("the local coordinator did not start");
}

absl::Status CheckRunning(std::optional<Process>& process, const char* name) {
  const std::optional<ProcessEnd> end = process ? process->Poll() : std::nullopt;
  if (!end) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("the local ", name, " ", DescribeEnd(end->exit_code, end->signal),
                   "; the same command resumes from the last checkpoint"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalCluster>> LocalCluster::Start(int slots,
                                                                  const std::string& device) {
  std::unique_ptr<LocalCluster> cluster(new LocalCluster());
  ASSIGN_OR_RETURN(cluster->state_dir_, MakeTemporaryFolder("lockstep-"));
  cluster->token_ = MakeSecret();
  // The user's own credentials are for some other cluster.
  const std::map<std::string, std::string> environment{{kTokenVariable, cluster->token_},
                                                       {kCredentialsVariable, ""}};
  ASSIGN_OR_RETURN(
      Process coordinator,
      Process::Start({.command = {SiblingProgram("lockstep-coordinator"), "--listen", "127.0.0.1:0",
                                  "--http", "off", "--state-dir", cluster->state_dir_},
                      .environment = environment,
                      .capture_stdout = true}));
  ASSIGN_OR_RETURN(cluster->address_,
                   ReadAddress(cluster->coordinator_.emplace(std::move(coordinator)).out().get()));
  ASSIGN_OR_RETURN(Process worker,
                   Process::Start({.command = {SiblingProgram("lockstep-worker"), "--coordinator",
                                               cluster->address_.ToString(), "--slots",
                                               absl::StrCat(slots), "--device", device, "--name",
                                               "local", "--quiet", "--share-stdin"},
                                   .environment = environment,
                                   .share_stdin = true}));
  cluster->worker_.emplace(std::move(worker));
  VLOG(1) << "started a local cluster of " << slots << " slots at " << cluster->address_.ToString();
  return cluster;
}

LocalCluster::~LocalCluster() {
  for (std::optional<Process>* process : {&worker_, &coordinator_}) {
    // Without a coordinator the trainers cannot hand over their state, so the worker gets no time
    // to stop.
    if (*process && CheckRunning(coordinator_, "").ok()) {
      (*process)->Signal(SIGTERM);
      (*process)->Wait(kStopTimeout);
    }
    process->reset();
  }
  std::error_code ignored;
  if (!state_dir_.empty()) fs::remove_all(state_dir_, ignored);
}

absl::Status LocalCluster::CheckAlive() {
  RETURN_IF_ERROR(CheckRunning(coordinator_, "coordinator"));
  return CheckRunning(worker_, "worker");
}

}  // namespace lockstep::client
