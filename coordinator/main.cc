#include <unistd.h>

#include <iostream>
#include <thread>

#include <absl/log/initialize.h>

#include "common/command_line.h"
#include "common/process.h"
#include "common/protocol.h"
#include "common/status.h"
#include "coordinator/edges/server.h"

namespace lockstep::coordinator {
namespace {

absl::Status Serve(const std::string& listen, Server::Options options) {
  SignalReader signals({SIGINT, SIGTERM});
  ASSIGN_OR_RETURN(options.listen, Address::Parse(listen));
  ASSIGN_OR_RETURN(const auto server, Server::Start(options));
  // Scripts read this line to learn the port, and that the coordinator is ready.
  std::cout << "listening on " << server->address().ToString() << '\n' << std::flush;
  const std::jthread stopper([&] {
    signals.Next(absl::InfiniteDuration());
    server->Stop();
  });
  const absl::Status status = server->Run();
  kill(getpid(), SIGTERM);  // Releases the stopper if no signal has.
  return status;
}

int Main(int argc, char** argv) {
  CLI::App app("Owns Lockstep's jobs, their membership and their checkpoints.",
               "lockstep-coordinator");
  Server::Options options;
  std::string listen = kDefaultCoordinator;
  app.add_option("--listen", listen, "HOST:PORT; port 0 picks a free one")->capture_default_str();
  app.add_option("--state-dir", options.state_dir, "The folder for the database")->required();
  app.add_flag("--insecure", options.insecure,
               "Allow listening beyond loopback, with no authentication");
  AddSeconds(app, "--heartbeat-timeout", options.timeouts.heartbeat,
             "The silence after which a node or trainer is dropped", /*least=*/0.1);
  if (const auto exit_status = ParseCommandLine(app, argc, argv)) return *exit_status;

  absl::InitializeLog();
  return ExitStatus(app, Serve(listen, options));
}

}  // namespace
}  // namespace lockstep::coordinator

int main(int argc, char** argv) { return lockstep::coordinator::Main(argc, argv); }
