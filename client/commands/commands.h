#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

// The subcommands of `lockstep`. Each returns its exit status, or an error for the caller to print.
namespace lockstep::client {

// Exit statuses beyond those in common/base/command_line.h.
inline constexpr int kExitUnreachable = 3;
inline constexpr int kExitDenied = 4;
inline constexpr int kExitTimeout = 124;

// An error can carry the status that it makes the program exit with.
absl::Status WithExitStatus(absl::Status error, int exit_status);
std::optional<int> ExitStatusOf(const absl::Status& error);

// What a job's `job` word is.
enum class Entry : uint8_t { kFile, kModule, kProgram };

// What the command line said. A command reads the fields for which it has flags.
struct Arguments {
  std::string coordinator;
  std::string credentials;
  // A job file or a script, or a job's id or name.
  std::string job;
  Entry entry = Entry::kFile;
  // As torchrun takes them: a number or a word; and N or MIN:MAX.
  std::string nproc_per_node;
  std::string nnodes;
  // For the job's command.
  std::vector<std::string> rest;
  std::vector<std::string> overrides;
  bool fresh = false;
  bool json = false;
  std::optional<int> workers;
  std::string device = "auto";
  int64_t since = 0;
  bool follow = false;
  std::optional<int> rank;
  bool now = false;
  std::optional<int> min;
  std::optional<int> max;
  std::string node;
  bool undo = false;
  std::string output;
  std::optional<int64_t> step;
  std::string tag;
  bool force = false;
  int steps = 100;
  std::string request_id;
  std::string tensorboard;
  std::optional<int64_t> tail;
  std::string awaited = "ended";
  std::optional<double> timeout;
  bool unverified = false;
  std::string advertise;
  std::vector<std::string> hosts;
  bool rotate = false;
  bool retire = false;
  std::string part;
};

absl::StatusOr<int> RunCommand(const Arguments& arguments);
absl::StatusOr<int> SubmitCommand(const Arguments& arguments);
absl::StatusOr<int> StatusCommand(const Arguments& arguments);
absl::StatusOr<int> WatchCommand(const Arguments& arguments);
absl::StatusOr<int> EventsCommand(const Arguments& arguments);
absl::StatusOr<int> ProfileCommand(const Arguments& arguments);
absl::StatusOr<int> ScaleCommand(const Arguments& arguments);
absl::StatusOr<int> DrainCommand(const Arguments& arguments);
absl::StatusOr<int> LogsCommand(const Arguments& arguments);
absl::StatusOr<int> CancelCommand(const Arguments& arguments);
absl::StatusOr<int> ExportCommand(const Arguments& arguments);
absl::StatusOr<int> CheckpointsCommand(const Arguments& arguments);
absl::StatusOr<int> ListCommand(const Arguments& arguments);
absl::StatusOr<int> NodesCommand(const Arguments& arguments);
absl::StatusOr<int> PauseCommand(const Arguments& arguments);
absl::StatusOr<int> ResumeCommand(const Arguments& arguments);
absl::StatusOr<int> WaitCommand(const Arguments& arguments);
absl::StatusOr<int> DoctorCommand(const Arguments& arguments);
absl::StatusOr<int> SelftestCommand(const Arguments& arguments);
absl::StatusOr<int> CredentialsCommand(const Arguments& arguments);

}  // namespace lockstep::client
