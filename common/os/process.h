#pragma once

#include <signal.h>
#include <sys/types.h>

#include <filesystem>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "common/os/files.h"

namespace lockstep {

struct ProcessOptions {
  // The program is looked up on its own PATH unless it holds a slash.
  std::vector<std::string> command;
  // Added to this process's own.
  std::map<std::string, std::string> environment;
  std::string working_dir;
  // The affinity mask; empty to inherit it.
  std::vector<int> cores;
  // Whether these streams become pipes, instead of being inherited.
  bool capture_stdout = false;
  bool capture_stderr = false;
  // Whether it reads this process's standard input, instead of /dev/null.
  bool share_stdin = false;
};

// How a process ended: by a signal, or else with an exit code.
struct ProcessEnd {
  bool clean() const { return exit_code == 0 && signal == 0; }

  int exit_code = 0;
  int signal = 0;
};

// A child in a process group of its own, so that the terminal's Ctrl-C does not reach it. The
// kernel kills it if the thread that started it ends, so even `kill -9` leaves no orphan. The
// destructor kills and reaps it.
class Process {
 public:
  static absl::StatusOr<Process> Start(const ProcessOptions& options);

  Process(Process&& other) noexcept;
  Process& operator=(Process&&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  // The pipes' non-blocking read ends.
  Descriptor& out() { return out_; }
  Descriptor& err() { return err_; }

  // Signals the child's whole group, unless the child has been reaped.
  void Signal(int signal) const;

  // How the child ended, if it has. What is left of its group is killed then.
  std::optional<ProcessEnd> Poll();
  // The same, after waiting up to `timeout` for that.
  std::optional<ProcessEnd> Wait(absl::Duration timeout);

 private:
  explicit Process(pid_t pid) : pid_(pid) {}

  pid_t pid_;
  std::optional<ProcessEnd> end_;
  Descriptor out_;
  Descriptor err_;
};

// What a command has printed; or if it fails, its complaint as an error.
absl::StatusOr<std::string> RunToEnd(std::vector<std::string> command);

// The program `name` in the folder of the running one, or the bare name if it is not there.
std::string SiblingProgram(const std::string& name);

// "exited with status 3" or "was killed by SIGKILL".
std::string DescribeEnd(int exit_code, int signal);

// Turns signals into reads on a descriptor. Create it before any thread: it blocks the signals in
// the calling thread, and new threads inherit that.
class SignalReader {
 public:
  SignalReader(std::initializer_list<int> signals);

  int fd() const { return fd_.get(); }
  // The next pending signal, after waiting up to `timeout` for one.
  std::optional<int> Next(absl::Duration timeout = absl::ZeroDuration());

 private:
  Descriptor fd_;
};

// Lets this process hold as many connections as the system allows it.
void RaiseDescriptorLimit();

// Whether `fd` became readable within `timeout`.
bool AwaitReadable(int fd, absl::Duration timeout);

}  // namespace lockstep
