#pragma once

#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <CLI/CLI.hpp>
#include <absl/status/statusor.h>

#include "client/cluster/client.h"

// The subcommands of `lockstep`. Each has a file in this folder, with its options, its flags and
// its code. To add one, copy pause.cc, declare its Add function below and call that in main.cc.
namespace lockstep::client {

// These options belong to no single subcommand, and main.cc fills them in.
struct GlobalOptions {
  ConnectionOptions connection;
  // The words after the script or after "--", which `run` and `submit` pass to the job's command.
  std::vector<std::string> job_arguments;
};

// Holds the subcommands and owns their options. It is not thread-safe.
class CommandSet {
 public:
  // A command returns the program's exit status, or an error for main() to print.
  template <typename Options>
  using Function = absl::StatusOr<int> (*)(const Options&, const GlobalOptions&);

  // `app` must outlive the set.
  explicit CommandSet(CLI::App& app) : app_(app) {}

  // Sets the heading under which --help lists the commands that are added next.
  void BeginGroup(std::string heading) { heading_ = std::move(heading); }

  // Adds a subcommand. Returns its parser and its options, for the caller to bind flags to.
  template <typename Options>
  std::pair<CLI::App&, Options&> Add(const std::string& name, const std::string& description,
                                     Function<Options> function) {
    const auto options = std::make_shared<Options>();
    return {AddBound(name, description,
                     [=](const GlobalOptions& global) { return function(*options, global); }),
            *options};
  }

  // Runs the subcommand that the parsed command line names. There must be one.
  absl::StatusOr<int> RunSelected(const GlobalOptions& global) const;

 private:
  using BoundFunction = std::function<absl::StatusOr<int>(const GlobalOptions&)>;

  CLI::App& AddBound(const std::string& name, const std::string& description,
                     BoundFunction function);

  CLI::App& app_;
  std::string heading_;
  std::map<std::string, BoundFunction> functions_;
};

// These add the flags that several commands have. Each target must outlive `app`.
CLI::Option* AddJobArgument(CLI::App& app, std::string& job);
void AddJsonFlag(CLI::App& app, bool& json, const std::string& effect = "Print one object");
void AddTensorBoardFlag(CLI::App& app, std::string& folder);

void AddCancelCommand(CommandSet& commands);
void AddCheckpointsCommand(CommandSet& commands);
void AddCompletionCommand(CommandSet& commands);
void AddCredentialsCommand(CommandSet& commands);
void AddDoctorCommand(CommandSet& commands);
void AddDrainCommand(CommandSet& commands);
void AddEventsCommand(CommandSet& commands);
void AddExportCommand(CommandSet& commands);
void AddListCommand(CommandSet& commands);
void AddLogsCommand(CommandSet& commands);
void AddNodesCommand(CommandSet& commands);
void AddPauseCommand(CommandSet& commands);
void AddProfileCommand(CommandSet& commands);
void AddResumeCommand(CommandSet& commands);
void AddRehearseCommand(CommandSet& commands);
void AddRunCommand(CommandSet& commands);
void AddScaleCommand(CommandSet& commands);
void AddSelftestCommand(CommandSet& commands);
void AddStatusCommand(CommandSet& commands);
void AddSubmitCommand(CommandSet& commands);
void AddWaitCommand(CommandSet& commands);
void AddWatchCommand(CommandSet& commands);

// Answers `lockstep __complete WORDS`, which the completion scripts call: prints what the last of
// `words` could become.
void PrintCompletions(CLI::App& app, std::span<const std::string> words,
                      ConnectionOptions connection);

}  // namespace lockstep::client
