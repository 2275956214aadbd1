// Turns the program that has this library in its LD_PRELOAD into a fork server for client.cc.
//
// A native program becomes one in place of running main(), when its libraries are initialised.
// Python is given python_server.py, which imports PyTorch and then calls ServeForks().

#include <dlfcn.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <tuple>
#include <vector>

#include "tests/system/forking/protocol.h"

namespace lockstep::forking {
namespace {

constexpr int kOwnerCheckMilliseconds = 500;

void Send(int connection, int number) { send(connection, &number, sizeof(number), MSG_NOSIGNAL); }

// Gives this fork the client's streams, folder, cores and environment, and returns its arguments.
char** TakeOverFromClient(int connection) {
  static Request request;
  Message message(request, sizeof(request));
  const ssize_t size = recvmsg(connection, &message.header, 0);
  if (size <= 0) _exit(1);
  Send(connection, getpid());
  close(connection);

  Descriptors descriptors{};
  std::memcpy(descriptors.data(), CMSG_DATA(CMSG_FIRSTHDR(&message.header)), sizeof(descriptors));
  for (int stream = 0; stream < 3; ++stream) dup2(descriptors.at(stream), stream);
  if (fchdir(descriptors.back()) != 0) _exit(1);
  for (const int descriptor : descriptors) close(descriptor);
  sched_setaffinity(0, sizeof(request.cores), &request.cores);

  auto* arguments = new std::vector<char*>;
  clearenv();
  const char* end = reinterpret_cast<char*>(&request) + size;
  for (char* text = request.strings.data(); text < end; text += std::strlen(text) + 1) {
    if (std::ssize(*arguments) < request.argument_count) {
      arguments->push_back(text);
    } else {
      putenv(text);
    }
  }
  arguments->push_back(nullptr);
  return arguments->data();
}

// The running forks, each with the connection to its client. Neither outlives the other.
class Forks {
 public:
  void Add(pid_t pid, int connection) { connections_[pid] = connection; }

  // Waits for a request, a fork's end or a client's end, or until the owner is due a check.
  void Wait(int child_signals) const {
    std::vector<pollfd> watched{{kListener, POLLIN}, {child_signals, POLLIN}};
    for (const auto& [pid, connection] : connections_) watched.push_back({connection, 0});
    poll(watched.data(), watched.size(), kOwnerCheckMilliseconds);
    signalfd_siginfo info{};
    std::ignore = read(child_signals, &info, sizeof(info));
  }

  void KillAbandoned() {
    std::erase_if(connections_, [](const auto& entry) {
      pollfd client{entry.second, 0};
      if (poll(&client, 1, 0) == 0) return false;
      kill(entry.first, SIGKILL);  // It may not have made its process group yet.
      kill(-entry.first, SIGKILL);
      close(entry.second);
      return true;
    });
  }

  void ReportEnded() {
    siginfo_t info{};
    while (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0) {
      // A worker kills what a trainer leaves in its group. Until it is reaped, the id is its own.
      kill(-info.si_pid, SIGKILL);
      int status = 0;
      waitpid(info.si_pid, &status, 0);
      if (const auto ended = connections_.extract(info.si_pid)) {
        Send(ended.mapped(), status);
        close(ended.mapped());
      }
    }
  }

  void CloseConnections() const {
    for (const auto& [pid, connection] : connections_) close(connection);
  }

 private:
  std::map<pid_t, int> connections_;
};

using MainFunction = int (*)(int, char**, char**);
MainFunction real_main = nullptr;

}  // namespace

// Returns only in a fork, with the arguments that it is to run with.
extern "C" char** ServeForks() {
  const char* variable = std::getenv(kOwnerVariable);
  if (variable == nullptr) _exit(1);
  const auto owner = static_cast<pid_t>(std::strtol(variable, nullptr, 10));
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  sigprocmask(SIG_SETMASK, &signals, nullptr);
  const int child_signals = signalfd(-1, &signals, SFD_NONBLOCK);

  Forks forks;
  while (kill(owner, 0) == 0) {
    forks.Wait(child_signals);
    forks.KillAbandoned();
    forks.ReportEnded();
    if (pollfd listener{kListener, POLLIN}; poll(&listener, 1, 0) <= 0) continue;
    const int connection = accept(kListener, nullptr, nullptr);
    const pid_t pid = PeerIsSameUser(connection) ? fork() : -1;
    if (pid == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      setsid();
      sigprocmask(SIG_UNBLOCK, &signals, nullptr);
      forks.CloseConnections();
      close(child_signals);
      close(kListener);
      return TakeOverFromClient(connection);
    }
    if (pid > 0) {
      forks.Add(pid, connection);
    } else {
      close(connection);
    }
  }
  _exit(0);
}

namespace {

int MainInForks(int /*argc*/, char** /*argv*/, char** /*environment*/) {
  char** arguments = ServeForks();
  // This runs after the handlers that main() registers, and spares libtorch's slow destructors.
  on_exit(
      [](int status, void*) {
        (void)std::fflush(nullptr);
        _exit(status);
      },
      nullptr);
  int count = 0;
  while (arguments[count] != nullptr) ++count;
  return real_main(count, arguments, environ);
}

}  // namespace

// Interposes the function through which glibc calls main(). Only Python's server has an argument.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" int __libc_start_main(MainFunction main, int argc, char** argv, void* init, void* fini,
                                 void* loader_fini, void* stack_end) {
  const auto start =
      reinterpret_cast<decltype(&__libc_start_main)>(dlsym(RTLD_NEXT, "__libc_start_main"));
  real_main = main;
  unsetenv("LD_PRELOAD");  // What the server itself starts is to be no server.
  return start(argc == 1 ? MainInForks : main, argc, argv, init, fini, loader_fini, stack_end);
}

}  // namespace lockstep::forking
