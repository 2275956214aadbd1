// This carries out the probe's faults, at the engine's fault points and within fsync().

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <thread>

#include "tests/programs/probe.h"
#include "worker/runtime/fault_points.h"

namespace probe {
namespace {

std::atomic<int64_t> last_step = 0;

bool Exists(const std::string& file) { return access(file.c_str(), F_OK) == 0; }

// Whether this process is the first to create `file`.
bool Claim(const std::string& file) {
  const int created = open(file.c_str(), O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  return created >= 0 && close(created) == 0;
}

void Freeze(int seconds) {
  // The kernel keeps a stopped process's timers running.
  sigevent wake{.sigev_signo = SIGCONT, .sigev_notify = SIGEV_SIGNAL};
  timer_t timer = nullptr;
  const itimerspec when{.it_value = {.tv_sec = seconds}};
  if (timer_create(CLOCK_MONOTONIC, &wake, &timer) == 0) timer_settime(timer, 0, &when, nullptr);
  (void)raise(SIGSTOP);
}

void Commit(const Json& fault) {
  Note({{"fault", fault}, {"pid", getpid()}});
  const std::string action = fault.at("do");
  const double seconds = fault.value("seconds", 1e6);
  if (action == "throw") {
    throw std::runtime_error("the probe gave up at " + fault.at("at").get<std::string>());
  }
  if (action == "kill") (void)raise(SIGKILL);
  if (action == "freeze") Freeze(static_cast<int>(seconds));
  while (action == "wait" && !Exists("go-on"))
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  if (action == "sleep") std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

}  // namespace

const Json& Settings() {
  static const Json settings = Json::parse(std::ifstream("probe.json"));
  return settings;
}

void Note(const Json& observation) {
  static std::mutex mutex;
  static std::ofstream log("probe-" + std::to_string(getpid()) + ".jsonl");
  const std::scoped_lock lock(mutex);
  log << observation.dump() << '\n' << std::flush;
}

void SetStep(int64_t step) { last_step = step; }

void Reach(const std::string& point, const std::string& file) {
  static const Json faults = Settings().value("faults", Json::array());
  for (int index = 0; const Json& fault : faults) {
    const std::string claim = "fault-" + std::to_string(index++);
    if (fault.at("at") != point || last_step < fault.value("step", 0)) continue;
    if (file.find(fault.value("file", "")) == std::string::npos) continue;
    if (fault.contains("joiner") && fault.at("joiner") != (last_step == 0)) continue;
    if (fault.contains("after") && !Exists("fault-" + fault.at("after").dump())) continue;
    if (Claim(claim) || fault.value("everyone", false)) Commit(fault);
  }
}

namespace {

void OnFaultPoint(std::string_view name) {
  static const std::map<std::string_view, std::string> points{
      {"ACTIVITY_REDUCING", "reducing"},
      {"ACTIVITY_FORMING", "forming"},
      {"ACTIVITY_TRANSFERRING", "transferring"},
      {"ACTIVITY_WAITING", "waiting"},
      {lockstep::kSummingFaultPoint, "summing"}};
  if (const auto point = points.find(name); point != points.end()) Reach(point->second);
}

[[gnu::constructor]] void InstallFaultHandler() { lockstep::SetFaultHandler(OnFaultPoint); }

}  // namespace
}  // namespace probe

// Only the checkpoint writer syncs regular files.
extern "C" int fsync(int fd) {
  static const auto real = reinterpret_cast<decltype(&fsync)>(dlsym(RTLD_NEXT, "fsync"));
  if ((static_cast<unsigned>(fcntl(fd, F_GETFL)) & O_DIRECTORY) == 0) {
    std::error_code ignored;
    probe::Reach("saving",
                 std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), ignored));
    if (probe::Exists("disk-is-full")) {
      errno = ENOSPC;
      return -1;
    }
  }
  return real(fd);
}

// probe_trainer.py calls these through ctypes.
extern "C" void ProbeSetStep(int64_t step) { probe::SetStep(step); }
extern "C" void ProbeNote(const char* json) { probe::Note(probe::Json::parse(json)); }
extern "C" bool ProbeReachThrows(const char* point) {
  try {
    probe::Reach(point);
  } catch (const std::runtime_error&) {
    return true;
  }
  return false;
}
