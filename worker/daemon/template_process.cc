#include "worker/daemon/template_process.h"

#include <sys/prctl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <iterator>

#include <absl/algorithm/container.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "common/base/status.h"
#include "common/job/python_command.h"
#include "common/net/protocol.h"
#include "common/os/packets.h"
#include "worker/daemon/python_launcher.h"

namespace lockstep::daemon {
namespace {

// The worker renews no lease while it waits for a fork, so this is well below a lease's length.
constexpr absl::Duration kTimeToFork = absl::Seconds(1);
// The lease watchdog reads a process's first environment, so a fork writes its id over this one.
constexpr size_t kRoomForTrainerId = 100;

}  // namespace

absl::StatusOr<TemplateProcess> TemplateProcess::Start(ProcessOptions options, bool snapshots) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return absl::ErrnoToStatus(errno, "cannot open a socket");
  Descriptor ours(ends[0]);
  const Descriptor theirs(ends[1]);
  std::vector<std::string> flags{absl::StrCat("--template=", theirs.get())};
  if (snapshots) flags.emplace_back("--snapshots");
  std::optional<std::vector<std::string>> command = ThroughLauncher(options.command, flags);
  if (!command) return absl::UnimplementedError("the command is no Python script");
  options.command = *std::move(command);
  options.environment[kTrainerVariable] = std::string(kRoomForTrainerId, '-');
  options.inherited_file = theirs.get();
  ASSIGN_OR_RETURN(Process process, Process::Start(options));
  return TemplateProcess(std::move(process), std::move(ours));
}

absl::Status TemplateProcess::Service() {
  const absl::StatusOr<Packet> packet = ReceivePacket(socket_);
  if (packet.ok() && packet->bytes != "ready") return absl::FailedPreconditionError(packet->bytes);
  ready_ = ready_ || packet.ok();
  if (absl::IsAborted(packet.status()) || process_.Poll())
    return absl::AbortedError("its template process has ended");
  return absl::OkStatus();
}

absl::StatusOr<Process> TemplateProcess::Fork(const ProcessOptions& options) {
  const std::optional<PythonCommand> command = PythonCommand::Parse(options.command);
  if (!command) return absl::InternalError("its command has changed");
  std::vector<std::string> fields{options.working_dir, absl::StrJoin(options.cores, " "),
                                  absl::StrCat(command->script.size())};
  absl::c_copy(command->script, std::back_inserter(fields));
  absl::c_copy(MergeEnvironment(options.environment), std::back_inserter(fields));
  ASSIGN_OR_RETURN(Pipe out, OpenPipe());
  ASSIGN_OR_RETURN(Pipe err, OpenPipe());
  // The template forks twice, and the kernel gives the orphan to this process. At any other time
  // the worker adopts nothing, since it would have to reap whatever the trainers leave.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const absl::Cleanup adopt_no_more = [] { prctl(PR_SET_CHILD_SUBREAPER, 0); };
  RETURN_IF_ERROR(SendPacket(socket_, absl::StrJoin(fields, std::string_view("\0", 1)),
                             std::array{out.write.get(), err.write.get()}));
  AwaitReadable(socket_.get(), kTimeToFork);
  const absl::StatusOr<Packet> answer = ReceivePacket(socket_);
  pid_t pid = 0;
  if (!answer.ok() || !absl::SimpleAtoi(answer->bytes, &pid))
    return absl::AbortedError("its template process has not forked");
  ASSIGN_OR_RETURN(Process process, Process::Adopt(pid, std::move(out.read), std::move(err.read)));
  // The fork waits for this, so that it never runs unless the worker knows of it.
  RETURN_IF_ERROR(SendPacket(answer->file, "go"));
  return process;
}

}  // namespace lockstep::daemon
