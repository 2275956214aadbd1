// `lockstep logs` prints the output of a job's trainers.

#include "client/commands/commands.h"
#include "client/output/display.h"
#include "client/output/json.h"
#include "common/base/status.h"

namespace lockstep::client {
namespace {

struct LogsOptions {
  std::string job;
  bool follow = false;
  std::optional<int> rank;
  std::optional<int64_t> tail;
  bool json = false;
};

absl::StatusOr<int> LogsCommand(const LogsOptions& options, const GlobalOptions& global) {
  ASSIGN_OR_RETURN(const auto client, Client::Open(global.connection));
  const auto print = [&](const v1::ReadLogsResponse& page) {
    for (const v1::LogLine& line : page.lines()) {
      if (options.rank && line.rank() != *options.rank) continue;
      std::cout << (options.json ? ToJson(line) : FormatLogLine(line)) << '\n';
    }
    std::cout << std::flush;
  };
  RETURN_IF_ERROR(client->ReadLogs(options.job, -options.tail.value_or(0), options.follow, print));
  return 0;
}

}  // namespace

void AddLogsCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("logs", "Print what a job's trainers printed", LogsCommand);
  AddJobArgument(app, options.job);
  app.add_flag("-f,--follow", options.follow, "Go on until the job ends");
  app.add_option("--rank", options.rank, "Only this rank's lines")->check(CLI::NonNegativeNumber);
  app.add_option("--tail", options.tail, "Begin so many of the job's lines before the end")
      ->check(CLI::Range(1, 1'000'000'000).description(""));
  AddJsonFlag(app, options.json, "Print one object per line");
}

}  // namespace lockstep::client
