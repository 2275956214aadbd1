// Checks whether this machine is fit to be a worker.

#include <unistd.h>

#include <filesystem>
#include <iostream>

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "client/cluster/client.h"
#include "client/output/json.h"
#include "client/output/tables.h"
#include "common/base/status.h"
#include "common/net/protocol.h"
#include "common/os/devices.h"
#include "common/os/process.h"

namespace lockstep::client {
namespace {

// Below this, trainers on one node may fall back to the network, and NCCL or a data loader may
// fail.
constexpr uintmax_t kRoomyShm = 1U << 30U;

struct Finding {
  std::string check;
  // "ok", "warning", "failed" or "skipped".
  std::string state;
  std::string detail;
};

using Findings = std::vector<Finding>;

void CheckDevices(const std::string& device, Findings& findings) {
  const absl::StatusOr<Devices> devices = FindDevices(device);
  const size_t gpus = devices.ok() ? devices->gpus.size() : 0;
  const absl::StatusOr<std::string> driver = ReadFile("/proc/driver/nvidia/version");
  if (driver.ok() || gpus > 0) {
    findings.push_back(
        {"driver", "ok", driver.ok() ? driver->substr(0, driver->find('\n')) : "libcuda answers"});
  } else {
    findings.push_back(
        {"driver", device == "cuda" ? "failed" : "skipped", "no NVIDIA driver is loaded"});
  }
  if (!devices.ok()) {
    findings.push_back({"gpus", "failed", std::string(devices.status().message())});
  } else if (gpus > 0) {
    findings.push_back({"gpus", "ok", absl::StrCat(gpus, " visible")});
  } else {
    findings.push_back(
        {"gpus", driver.ok() && device != "cpu" ? "warning" : "skipped",
         absl::StrCat("none in use; a worker would offer ", devices->usable_cores, " cpu slots")});
  }

  const absl::StatusOr<std::string> described =
      RunToEnd({SiblingProgram(kBuiltinTrainer), "describe"});
  const std::string text = described.value_or("");
  const std::vector<std::string> words =
      absl::StrSplit(absl::StripAsciiWhitespace(text), absl::MaxSplits(' ', 3));
  if (words.size() != 4) {
    findings.push_back(
        {"pytorch", "failed",
         absl::StrCat(kBuiltinTrainer, " does not run: ", described.status().message())});
    findings.push_back({"nccl", "skipped", "it is part of PyTorch"});
    return;
  }
  const bool blind = gpus > 0 && words[2] == "0";
  findings.push_back(
      {"pytorch", blind ? "failed" : "ok",
       words[0] + (blind ? " sees no GPU; install a CUDA build that this driver supports" : "")});
  if (words[1] == "1") {
    findings.push_back({"nccl", "ok", words[3]});
  } else {
    findings.push_back({"nccl", gpus > 0 ? "failed" : "skipped", words[3]});
  }
}

Finding CheckSharedMemory() {
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space("/dev/shm", error);
  if (error || access("/dev/shm", W_OK) != 0)
    return {"/dev/shm", "failed", "it is missing or cannot be written; mount a tmpfs there"};
  const std::string free = absl::StrCat(space.available >> 20U, " MiB free");
  if (space.available >= kRoomyShm) return {"/dev/shm", "ok", free};
  return {"/dev/shm", "warning", free + "; give it 1 GiB or more, as with --shm-size"};
}

// One call shows both that the coordinator takes the token, and that it gets through to this node.
void CheckNetwork(const Arguments& arguments, Findings& findings) {
  const auto fail = [&](const char* check, const absl::Status& status) {
    findings.push_back({check, "failed", std::string(status.message())});
  };
  const absl::StatusOr<std::unique_ptr<Client>> client = Client::Open(arguments);
  if (!client.ok()) return fail("coordinator", client.status());
  const absl::StatusOr<std::string> host =
      arguments.advertise.empty() ? LocalAddressToward(*Address::Parse(arguments.coordinator))
                                  : arguments.advertise;
  if (!host.ok()) return fail("coordinator", host.status());
  Address own{*host};
  const absl::StatusOr<Descriptor> listener = Listen(own);
  if (!listener.ok())
    return fail("address",
                WithContext(listener.status(), "--advertise must be an address of this machine"));

  const absl::Status dialled = (*client)->DialBack(own);
  if (!dialled.ok() && !dialled.message().starts_with("cannot connect to"))
    return fail("coordinator", dialled);
  findings.push_back({"coordinator", "ok", arguments.coordinator + " accepts the token"});
  // From elsewhere, such an address leads to another machine.
  if (dialled.ok() && AwaitReadable(listener->get(), absl::Seconds(1))) {
    findings.push_back({"address", "ok", "the coordinator reaches this node at " + own.host});
  } else {
    findings.push_back(
        {"address", "failed",
         absl::StrCat("the coordinator does not reach this node at ", own.host,
                      dialled.ok() ? "" : ": ", dialled.message(),
                      "; open the firewall between the nodes, or give another --advertise")});
  }
}

}  // namespace

absl::StatusOr<int> DoctorCommand(const Arguments& arguments) {
  Findings findings;
  CheckDevices(arguments.device, findings);
  findings.push_back(CheckSharedMemory());
  CheckNetwork(arguments, findings);

  Table table{{"CHECK", "STATE", "DETAIL"}};
  nlohmann::ordered_json report;
  for (const auto& [check, state, detail] : findings) {
    table.push_back({check, state, detail});
    report["checks"].push_back({{"check", check}, {"state", state}, {"detail", detail}});
  }
  std::cout << (arguments.json ? Dump(report) + "\n" : Align(table));
  return std::ranges::count(findings, "failed", &Finding::state) > 0 ? 1 : 0;
}

}  // namespace lockstep::client
