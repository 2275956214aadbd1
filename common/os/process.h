#pragma once

#include <signal.h>
#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "common/os/files.h"

// This file starts, signals and waits for child processes.
namespace lockstep {

struct ProcessOptions {
  // The program is looked up on the child's PATH, unless its name holds a slash.
  std::vector<std::string> command;
  // These variables are added to this process's own.
  std::map<std::string, std::string> environment;
  std::string working_dir;
  // The child may run on these cores. If there are none, it inherits the affinity mask.
  std::vector<int> cores;
  // A captured stream becomes a pipe. Otherwise the child inherits it.
  bool capture_stdout = false;
  bool capture_stderr = false;
  // If this is set, the child reads this process's standard input instead of /dev/null.
  bool share_stdin = false;
  // The child has this descriptor open under the same number, unless it is -1.
  int inherited_file = -1;
};

struct Pipe {
  Descriptor read;
  Descriptor write;
};

// Returns a pipe that no child inherits. Unless it is `wanted`, both ends are invalid.
absl::StatusOr<Pipe> OpenPipe(bool wanted = true);

// Returns this process's environment with `additions`, as NAME=VALUE.
std::vector<std::string> MergeEnvironment(const std::map<std::string, std::string>& additions);

// A ProcessEnd says how a process ended: by a signal, or else with an exit code.
struct ProcessEnd {
  bool clean() const { return exit_code == 0 && signal == 0; }

  int exit_code = 0;
  int signal = 0;
};

// Owns a child process, which the destructor kills and reaps. The child has a process group of its
// own, so that the terminal's Ctrl-C does not reach it. The kernel kills it if the thread that
// started it ends, so even `kill -9` of the parent leaves no orphan. posix_spawn() cannot arrange
// that, which is why this class forks. A Process is not thread-safe.
class Process {
 public:
  static absl::StatusOr<Process> Start(const ProcessOptions& options);
  // Takes charge of a child that leads its own group, and of the read ends of its streams.
  static absl::StatusOr<Process> Adopt(pid_t pid, Descriptor out, Descriptor err);

  Process(Process&& other) noexcept;
  Process& operator=(Process&&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  // These return the non-blocking read ends of the captured streams.
  Descriptor& out() { return out_; }
  Descriptor& err() { return err_; }

  // Signals the child's whole group, unless the child has been reaped.
  void Signal(int signal) const;

  // Returns how the child ended, if it has, and then kills what is left of its group.
  std::optional<ProcessEnd> Poll();
  // Waits up to `timeout` for the child to end, and then does the same as Poll().
  std::optional<ProcessEnd> Wait(absl::Duration timeout);

 private:
  explicit Process(pid_t pid) : pid_(pid) {}
  void Capture(Descriptor out, Descriptor err);

  pid_t pid_;
  std::optional<ProcessEnd> end_;
  Descriptor out_;
  Descriptor err_;
};

// Runs a command and returns its standard output. If the command fails, the error's message is its
// standard error.
absl::StatusOr<std::string> RunToEnd(std::vector<std::string> command);

// Returns the path of the program `name` in the running program's folder, or the bare name if it is
// not there.
std::string SiblingProgram(const std::string& name);

// Returns a phrase such as "exited with status 3" or "was killed by SIGKILL".
std::string DescribeEnd(int exit_code, int signal);

// Lets this process hold as many connections as the system allows it.
void RaiseDescriptorLimit();

// Returns whether `fd` became readable within `timeout`.
bool AwaitReadable(int fd, absl::Duration timeout);

}  // namespace lockstep
