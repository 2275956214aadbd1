#include "client/cluster/local_cluster.h"

#include <unistd.h>

#include <absl/log/log.h>
#include <absl/strings/strip.h>

#include "common/base/status.h"
#include "common/net/protocol.h"
#include "common/net/tokens.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kStartTimeout = absl::Seconds(60);
constexpr absl::Duration kStopTimeout = absl::Seconds(5);
// This is the default of workers.grace.
constexpr double kUsualGraceSeconds = 30;
// The programs' flags take no longer time than this.
constexpr double kLongestSeconds = 999'999;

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

absl::StatusOr<std::unique_ptr<LocalCluster>> LocalCluster::Create(Credentials credentials) {
  std::unique_ptr<LocalCluster> cluster(new LocalCluster(std::move(credentials)));
  ASSIGN_OR_RETURN(cluster->folder_, MakeTemporaryFolder("lockstep-"));
  return cluster;
}

absl::StatusOr<Process> LocalCluster::StartProgram(ProcessOptions options) const {
  options.command[0] = SiblingProgram(options.command[0]);
  // The user's own credentials are for some other cluster.
  options.environment = {{kTokenVariable, credentials_.token}, {kCredentialsVariable, ""}};
  return Process::Start(options);
}

absl::StatusOr<fs::path> LocalCluster::WriteTlsFiles(const std::string& name,
                                                     const TlsFiles& tls) const {
  const fs::path folder = folder_ / name;
  RETURN_IF_ERROR(CreateFolders(folder));
  RETURN_IF_ERROR(tls.Write(folder));
  return folder;
}

absl::StatusOr<Address> LocalCluster::StartCoordinator(
    const Address& listen, const TlsFiles& tls, std::optional<absl::Duration> heartbeat_timeout) {
  std::vector<std::string> command{"lockstep-coordinator", "--listen=" + listen.ToString(),
                                   "--http=off", "--state-dir=" + folder_.string(),
                                   "--ignore-sigterm"};
  if (heartbeat_timeout) {
    const double seconds = std::min(absl::ToDoubleSeconds(*heartbeat_timeout), kLongestSeconds);
    command.push_back(absl::StrCat("--heartbeat-timeout=", seconds));
  }
  if (tls.key.empty()) {
    command.emplace_back("--insecure");
  } else {
    ASSIGN_OR_RETURN(const fs::path folder, WriteTlsFiles("coordinator", tls));
    RETURN_IF_ERROR(WritePrivateFile(folder / kTokensFile, FormatGrants(MakeGrants())));
    command.insert(command.end(), {"--credentials", folder});
  }
  ASSIGN_OR_RETURN(Process coordinator,
                   StartProgram({.command = std::move(command), .capture_stdout = true}));
  return ReadAddress(coordinator_.emplace(std::move(coordinator)).out().get());
}

absl::Status LocalCluster::StartWorker(const WorkerOptions& options) {
  std::vector<std::string> command{"lockstep-worker", "--quiet", "--share-stdin"};
  const auto add = [&](const char* flag, const auto& value) {
    command.push_back(absl::StrCat(flag, "=", value));
  };
  add("--coordinator", options.coordinator.ToString());
  add("--name", options.name);
  add("--slots", options.slots);
  add("--device", options.device);
  if (!options.advertise.empty()) add("--advertise", options.advertise);
  if (!credentials_.tls.authority.empty()) {
    ASSIGN_OR_RETURN(const fs::path folder, WriteTlsFiles("worker", credentials_.tls));
    add("--credentials", folder.string());
  }
  if (options.launch) {
    RETURN_IF_ERROR(WritePrivateFile(folder_ / "launch", options.launch->SerializeAsString()));
    add("--launch", (folder_ / "launch").string());
    // The caller decides how long to wait for the coordinator.
    add("--connect-timeout", kLongestSeconds);
    const v1::WorkersSpec& workers = options.launch->spec().workers();
    const double grace = workers.has_grace() ? workers.grace() : kUsualGraceSeconds;
    add("--grace", std::min(grace + absl::ToDoubleSeconds(kStopTimeout), kLongestSeconds));
  }
  ASSIGN_OR_RETURN(Process worker, StartProgram({.command = std::move(command),
                                                 .capture_stdout = options.launch.has_value(),
                                                 .share_stdin = true}));
  worker_.emplace(std::move(worker));
  VLOG(1) << "started a worker of " << options.slots << " slots for "
          << options.coordinator.ToString();
  return absl::OkStatus();
}

void LocalCluster::Stop(std::optional<Process>& process, int signal) {
  // Without a coordinator the trainers cannot hand over their state, so the worker gets no time to
  // stop.
  if (process && CheckRunning(coordinator_, "").ok()) {
    process->Signal(signal);
    process->Wait(kStopTimeout);
  }
  process.reset();
}

LocalCluster::~LocalCluster() {
  StopWorker();
  Stop(coordinator_, SIGINT);
  std::error_code ignored;
  if (!folder_.empty()) fs::remove_all(folder_, ignored);
}

absl::Status LocalCluster::CheckAlive(bool is_stopping) {
  RETURN_IF_ERROR(CheckRunning(coordinator_, "coordinator"));
  const std::optional<ProcessEnd> end = worker_ ? worker_->Poll() : std::nullopt;
  return !end || (is_stopping && end->clean()) ? absl::OkStatus() : CheckRunning(worker_, "worker");
}

}  // namespace lockstep::client
