#include "common/os/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include <absl/log/check.h>
#include <absl/strings/ascii.h>
#include <absl/time/clock.h>

#include "common/base/status.h"

namespace lockstep {

absl::StatusOr<Pipe> OpenPipe(bool wanted) {
  std::array<int, 2> ends{-1, -1};
  if (wanted && pipe2(ends.data(), O_CLOEXEC) != 0) {
    return absl::ErrnoToStatus(errno, "cannot open a pipe");
  }
  return Pipe{Descriptor(ends[0]), Descriptor(ends[1])};
}

std::vector<std::string> MergeEnvironment(const std::map<std::string, std::string>& additions) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!additions.contains(std::string(*entry, std::strcspn(*entry, "=")))) {
      entries.emplace_back(*entry);
    }
  }
  for (const auto& [name, value] : additions) entries.push_back(absl::StrCat(name, "=", value));
  return entries;
}

namespace {

std::vector<char*> Pointers(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// The child writes a StartFailure to its parent if it does not get as far as running the program.
struct StartFailure {
  bool in_chdir;
  int error;
};

}  // namespace

absl::StatusOr<Process> Process::Start(const ProcessOptions& options) {
  CHECK(!options.command.empty());
  // After fork, a child of a threaded parent must not allocate.
  const std::vector<std::string> environment = MergeEnvironment(options.environment);
  const std::vector<char*> argv = Pointers(options.command);
  const std::vector<char*> envp = Pointers(environment);
  cpu_set_t cores;
  CPU_ZERO(&cores);
  for (const int core : options.cores) CPU_SET(core, &cores);
  ASSIGN_OR_RETURN(Pipe out, OpenPipe(options.capture_stdout));
  ASSIGN_OR_RETURN(Pipe err, OpenPipe(options.capture_stderr));
  ASSIGN_OR_RETURN(Pipe report, OpenPipe());
  const pid_t parent = getpid();

  const pid_t pid = fork();
  if (pid < 0) return absl::ErrnoToStatus(errno, "cannot start a process");
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    setsid();
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    for (const int ignored : {SIGPIPE, SIGXFSZ}) (void)signal(ignored, SIG_DFL);
    if (!options.cores.empty()) sched_setaffinity(0, sizeof(cores), &cores);
    if (!options.share_stdin) {
      if (const int null = open("/dev/null", O_RDONLY | O_CLOEXEC); null >= 0)
        dup2(null, STDIN_FILENO);
    }
    if (out.write.valid()) dup2(out.write.get(), STDOUT_FILENO);
    if (err.write.valid()) dup2(err.write.get(), STDERR_FILENO);
    if (options.inherited_file >= 0) fcntl(options.inherited_file, F_SETFD, 0);
    StartFailure failure{};
    failure.in_chdir = !options.working_dir.empty() && chdir(options.working_dir.c_str()) != 0;
    environ = const_cast<char**>(envp.data());  // execvp() must search the child's PATH.
    if (!failure.in_chdir) execvp(argv[0], argv.data());
    failure.error = errno;
    _exit(write(report.write.get(), &failure, sizeof(failure)) < 0 ? 126 : 127);
  }

  Process process(pid);
  report.write = {};
  if (StartFailure failure{};
      TEMP_FAILURE_RETRY(read(report.read.get(), &failure, sizeof(failure))) > 0) {
    return absl::ErrnoToStatus(failure.error,
                               failure.in_chdir
                                   ? absl::StrCat("cannot enter the folder ", options.working_dir)
                                   : absl::StrCat("cannot run '", options.command[0], "'"));
  }
  process.Capture(std::move(out.read), std::move(err.read));
  return process;
}

absl::StatusOr<Process> Process::Adopt(pid_t pid, Descriptor out, Descriptor err) {
  if (siginfo_t info{}; pid <= 0 || waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0)
    return absl::FailedPreconditionError("the forked process has not become the worker's child");
  Process process(pid);
  process.Capture(std::move(out), std::move(err));
  return process;
}

void Process::Capture(Descriptor out, Descriptor err) {
  out_ = std::move(out);
  err_ = std::move(err);
  for (const Descriptor* pipe : {&out_, &err_}) {
    if (pipe->valid()) fcntl(pipe->get(), F_SETFL, O_NONBLOCK);
  }
}

Process::Process(Process&& other) noexcept
    : pid_(other.pid_),
      end_(std::exchange(other.end_, ProcessEnd())),
      out_(std::move(other.out_)),
      err_(std::move(other.err_)) {}

Process::~Process() {
  if (end_) return;
  Signal(SIGKILL);
  TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
}

void Process::Signal(int signal) const {
  if (!end_) kill(-pid_, signal);
}

std::optional<ProcessEnd> Process::Poll() {
  if (end_) return end_;
  // WNOWAIT leaves the child unreaped, so that its id cannot be reused before its group is killed.
  siginfo_t info{};
  if (waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) {
    return std::nullopt;
  }
  Signal(SIGKILL);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
  return end_ = {.exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 0,
                 .signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0};
}

std::optional<ProcessEnd> Process::Wait(absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  while (!Poll() && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(2));
  return end_;
}

absl::StatusOr<std::string> RunToEnd(std::vector<std::string> command) {
  ASSIGN_OR_RETURN(Process process, Process::Start({.command = std::move(command),
                                                    .capture_stdout = true,
                                                    .capture_stderr = true}));
  // Both pipes are read in turns, since the command stalls when either is full.
  std::array<pollfd, 2> pipes{{{.fd = process.out().get(), .events = POLLIN},
                               {.fd = process.err().get(), .events = POLLIN}}};
  std::array<std::string, 2> texts;
  std::array<char, 16384> block{};
  while (pipes[0].fd >= 0 || pipes[1].fd >= 0) {
    poll(pipes.data(), pipes.size(), -1);
    for (size_t i = 0; i < pipes.size(); ++i) {
      if (pipes.at(i).revents == 0) continue;
      const ssize_t count = read(pipes.at(i).fd, block.data(), block.size());
      if (count > 0) texts.at(i).append(block.data(), count);
      if (count == 0) pipes.at(i).fd = -1;
    }
  }
  const auto& [output, errors] = texts;
  const ProcessEnd end = *process.Wait(absl::InfiniteDuration());
  if (end.clean()) return output;
  return absl::InternalError(errors.empty() ? "it " + DescribeEnd(end.exit_code, end.signal)
                                            : absl::StripAsciiWhitespace(errors));
}

std::string SiblingProgram(const std::string& name) {
  std::error_code error;
  const auto path = std::filesystem::read_symlink("/proc/self/exe", error).parent_path() / name;
  return !error && access(path.c_str(), X_OK) == 0 ? path.string() : name;
}

std::string DescribeEnd(int exit_code, int signal) {
  if (signal == 0) return absl::StrCat("exited with status ", exit_code);
  // sigabbrev_np() would give the names, but only since glibc 2.32.
  static const auto& names = *new std::map<int, std::string>{
      {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGHUP, "SIGHUP"},
      {SIGILL, "SIGILL"},   {SIGINT, "SIGINT"},   {SIGKILL, "SIGKILL"}, {SIGPIPE, "SIGPIPE"},
      {SIGSEGV, "SIGSEGV"}, {SIGTERM, "SIGTERM"}, {SIGXFSZ, "SIGXFSZ"}};
  const auto name = names.find(signal);
  return absl::StrCat("was killed by ",
                      name == names.end() ? absl::StrCat("signal ", signal) : name->second);
}

void RaiseDescriptorLimit() {
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
  }
}

bool AwaitReadable(int fd, absl::Duration timeout) {
  pollfd entry{.fd = fd, .events = POLLIN};
  const timespec limit = absl::ToTimespec(timeout);
  return TEMP_FAILURE_RETRY(
             ppoll(&entry, 1, timeout == absl::InfiniteDuration() ? nullptr : &limit, nullptr)) > 0;
}

}  // namespace lockstep
