// Runs a program as a fork of a server that has already loaded it, and stands in for that fork.
//
// usage: fork-client PROGRAM ARGUMENT...
//        NAME ARGUMENT...      where NAME is a link to fork-client, and NAME.real one to the
//        program
//
// It is linked statically, so that an LD_PRELOAD which is meant for the program costs it nothing.

#include <fcntl.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "tests/system/forking/protocol.h"

namespace lockstep::forking {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;

// Libraries read these variables while they load, so each set of values needs its own server.
constexpr std::array kLoadTimePrefixes{"CUDA_",   "GLIBC_", "KMP_", "LD_",
                                       "MALLOC_", "MKL_",   "OMP_", "PYTHONPATH="};

volatile sig_atomic_t fork_pid = 0;

[[noreturn]] void Die(const char* what) {
  std::perror((std::string("fork-client: ") + what).c_str());
  _exit(127);
}

std::vector<char*> Pointers(Strings& strings) {
  std::vector<char*> pointers;
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

[[noreturn]] void Exec(Strings command, char** environment) {
  execve(command[0].c_str(), Pointers(command).data(), environment);
  Die(command[0].c_str());
}

// A fork would be in its server's namespaces, and not in those that a test has set up.
bool SharesNamespacesWith(const std::string& pid) {
  return std::ranges::all_of(std::array{"/ns/net", "/ns/mnt"}, [&](const std::string& kind) {
    std::error_code ignored;
    return fs::read_symlink("/proc/self" + kind, ignored) ==
           fs::read_symlink("/proc/" + pid + kind, ignored);
  });
}

Strings LoadTimeEnvironment() {
  Strings entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const auto matches = [&](const char* start) {
      return std::string_view(*entry).starts_with(start);
    };
    if (std::ranges::any_of(kLoadTimePrefixes, matches)) entries.emplace_back(*entry);
  }
  std::ranges::sort(entries);
  return entries;
}

// Starts the server as a daemon, so that it is no descendant of anything that a test kills.
void StartServer(int listener, const std::string& program, Strings environment) {
  if (const pid_t child = fork(); child != 0) {
    waitpid(child, nullptr, 0);
    return;
  }
  setsid();
  if (fork() != 0) _exit(0);

  dup2(listener, kListener);
  const int null = open("/dev/null", O_RDWR);
  for (int stream = 0; stream < kListener; ++stream) dup2(null, stream);
  for (int other = kListener + 1; other < 1024; ++other) close(other);
  if (chdir("/") != 0) _exit(1);

  Strings command{program};
  if (fs::path(program).filename().string().starts_with("python")) {
    command.emplace_back(PYTHON_SERVER);
  }
  const char* preload = std::getenv("LD_PRELOAD");
  std::erase_if(environment, [](const auto& entry) { return entry.starts_with("LD_PRELOAD="); });
  environment.push_back(std::string("LD_PRELOAD=") + (preload != nullptr ? preload : "") +
                        " " SERVER_LIBRARY);
  for (const std::string name : {kOwnerVariable, "HOME", "PATH"}) {
    if (const char* value = std::getenv(name.c_str())) environment.push_back(name + "=" + value);
  }
  Exec(command, Pointers(environment).data());
}

// Whoever finds no server binds its address and starts it. Requests queue up until it has loaded.
int Connect(const std::string& program, const std::string& owner) {
  const Strings environment = LoadTimeEnvironment();
  std::string key = program;
  for (const std::string& entry : environment) key += '\n' + entry;
  const std::string name =
      "lockstep-forks-" + owner + "-" + std::to_string(std::hash<std::string>()(key));
  sockaddr_un abstract{.sun_family = AF_UNIX};
  name.copy(abstract.sun_path + 1, sizeof(abstract.sun_path) - 1);
  const auto* address = reinterpret_cast<const sockaddr*>(&abstract);

  const int connection = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  const int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  const bool is_first =
      bind(listener, address, sizeof(abstract)) == 0 && listen(listener, SOMAXCONN) == 0;
  if (is_first) StartServer(listener, program, environment);
  // This fails in the instant between another client's bind() and listen().
  std::ignore = connect(connection, address, sizeof(abstract));
  close(listener);
  return connection;
}

bool SendRequest(int connection, const Strings& command) {
  static Request request;
  sched_getaffinity(0, sizeof(request.cores), &request.cores);
  request.argument_count = static_cast<int>(command.size());
  std::string strings;
  for (const std::string& word : command) strings += word + '\0';
  for (char** entry = environ; *entry != nullptr; ++entry) strings += std::string(*entry) + '\0';
  if (strings.size() > request.strings.size()) return false;
  std::ranges::copy(strings, request.strings.begin());

  Message message(request, offsetof(Request, strings) + strings.size());
  const Descriptors descriptors{0, 1, 2, open(".", O_RDONLY | O_CLOEXEC)};
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof(descriptors));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), descriptors.data(), sizeof(descriptors));
  return sendmsg(connection, &message.header, MSG_NOSIGNAL) > 0;
}

bool Receive(int connection, int& number) {
  return TEMP_FAILURE_RETRY(recv(connection, &number, sizeof(number), 0)) == sizeof(number);
}

// Passes signals on to the fork while it runs, and then ends in the same way as the fork.
int StandIn(int connection, pid_t pid) {
  fork_pid = pid;
  for (int number = 1; number < NSIG; ++number) {
    (void)signal(number, [](int received) { kill(-fork_pid, received); });
  }
  // SIGSTOP cannot be passed on. The harness finds the fork by this name, and stops it too.
  prctl(PR_SET_NAME, ("fork:" + std::to_string(pid)).c_str());

  int status = 0;
  if (!Receive(connection, status)) Die("the server has gone");
  if (WIFSIGNALED(status)) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    (void)signal(WTERMSIG(status), SIG_DFL);
    (void)raise(WTERMSIG(status));
  }
  return WEXITSTATUS(status);
}

int Main(Strings command) {
  if (fs::path(command[0]).filename() == "fork-client") {
    command.erase(command.begin());
    if (command.empty()) return 2;
    // The caller, such as CTest, is the test run.
    setenv(kOwnerVariable, std::to_string(getppid()).c_str(), /*replace=*/0);
  } else {
    // Unlike the first argument, this is a path even if the link was found through PATH.
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const std::string link = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
    command[0] = fs::read_symlink(link + ".real");
  }

  const char* variable = std::getenv(kOwnerVariable);
  const std::string owner = variable != nullptr ? variable : "";
  if (!owner.empty() && SharesNamespacesWith(owner)) {
    const int connection = Connect(command[0], owner);
    if (int pid = 0; PeerIsSameUser(connection) && SendRequest(connection, command) &&
                     Receive(connection, pid)) {
      return StandIn(connection, pid);
    }
    close(connection);
  }
  // A fork is only quicker. If the server could not start, the program itself will say why.
  Exec(command, environ);
}

}  // namespace
}  // namespace lockstep::forking

int main(int argc, char** argv) { return lockstep::forking::Main({argv, argv + argc}); }
