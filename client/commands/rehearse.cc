// `lockstep rehearse` shows whether a script can be resumed from its snapshots. It has `lockstep
// run` run the script twice, and python/lockstep/_snapshots/rehearsal.py does the rest.

#include <filesystem>
#include <iostream>

#include <absl/cleanup/cleanup.h>

#include "client/commands/commands.h"
#include "common/base/status.h"
#include "common/os/process.h"
#include "common/os/signals.h"

namespace lockstep::client {
namespace {

struct RehearseOptions {
  int steps = 0;
  const CLI::App* command = nullptr;
};

// Returns the exit status of `lockstep run`.
absl::StatusOr<int> RunOnce(const RehearseOptions& options, const std::filesystem::path& folder,
                            const std::string& name, SignalReader& signals) {
  std::vector<std::string> command{SiblingProgram("lockstep"), "run", "--snapshots",
                                   "--rehearsal-dir", folder};
  for (std::string& word : options.command->remaining()) command.push_back(std::move(word));
  const std::string rehearsal = absl::StrCat(name, " ", options.steps, " ", folder.string());
  ASSIGN_OR_RETURN(Process run, Process::Start({.command = std::move(command),
                                                .environment = {{"LOCKSTEP_REHEARSAL", rehearsal}},
                                                .share_stdin = true}));
  while (true) {
    if (const std::optional<ProcessEnd> end = run.Poll())
      return end->signal != 0 ? 128 + end->signal : end->exit_code;
    const std::optional<int> signal = signals.Next(absl::InfiniteDuration());
    if (signal && *signal != SIGCHLD) run.Signal(*signal);
  }
}

absl::StatusOr<int> RehearseCommand(const RehearseOptions& options,
                                    const GlobalOptions& /*global*/) {
  SignalReader signals({SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM});
  ASSIGN_OR_RETURN(const std::filesystem::path folder, MakeTemporaryFolder("lockstep-"));
  const absl::Cleanup remove_folder = [&] {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  };
  std::cerr << "lockstep: first a calm run\n";
  ASSIGN_OR_RETURN(int status, RunOnce(options, folder, "calm", signals));
  if (status != 0) return status;
  // Each rank on this node has left its fingerprints there.
  if (std::error_code ignored; !std::filesystem::exists(folder / "calm", ignored))
    return BadInput("the script has ended without training a model of PyTorch's");
  std::cerr << "lockstep: now a run that loses a process in mid-epoch\n";
  ASSIGN_OR_RETURN(status, RunOnce(options, folder, "disturbed", signals));
  if (status == 0) std::cout << "The script resumes: each step was as in the calm run.\n";
  return status;
}

}  // namespace

void AddRehearseCommand(CommandSet& commands) {
  const auto [app, options] = commands.Add(
      "rehearse", "Show whether a torchrun script resumes from its snapshots", RehearseCommand);
  app.add_option("--steps", options.steps,
                 "The steps of each run; default: into the third epoch. It comes first")
      ->check(CLI::Range(10, 1'000'000'000).description(""));
  app.prefix_command()->fallthrough(false);
  app.footer(
      "All other arguments are those of 'lockstep run', such as: --nproc-per-node 2 train.py");
  options.command = &app;
}

}  // namespace lockstep::client
