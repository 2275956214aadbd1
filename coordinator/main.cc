// This is lockstep-coordinator. It reads its flags, and runs a Server until a signal stops it.

#include <unistd.h>

#include <iostream>
#include <thread>

#include <absl/log/initialize.h>

#include "common/base/command_line.h"
#include "common/base/logging.h"
#include "common/base/status.h"
#include "common/net/credentials.h"
#include "common/net/protocol.h"
#include "common/net/tokens.h"
#include "common/os/process.h"
#include "common/os/signals.h"
#include "coordinator/server/server.h"

namespace lockstep::coordinator {
namespace {

absl::Status Serve(const std::string& listen, const std::string& http, bool ignores_sigterm,
                   Server::Options options) {
  SignalReader signals({SIGINT, SIGTERM});
  // A closed pipe and a file that is too large then show as errors.
  for (const int ignored : {SIGPIPE, SIGXFSZ}) (void)signal(ignored, SIG_IGN);
  RaiseDescriptorLimit();
  ASSIGN_OR_RETURN(options.own_token, TokenFromEnvironment());
  if (!options.own_token.empty() && options.own_token.size() < kShortestToken) {
    return BadInput(kTokenVariable, " must have at least ", kShortestToken, " characters");
  }
  ASSIGN_OR_RETURN(options.listen, Address::Parse(listen));
  if (http.empty()) {
    options.http = {options.listen.host,
                    options.listen.port == kDefaultPort ? kDefaultPort + 1 : 0};
  } else if (http != "off") {
    ASSIGN_OR_RETURN(options.http, Address::Parse(http));
  }
  ASSIGN_OR_RETURN(const auto server, Server::Start(options));
  // Scripts read this line to learn the port, and that the coordinator is ready.
  std::cout << "listening on " << server->address().ToString() << '\n';
  if (options.http) std::cout << "web page on " << server->url() << '\n';
  std::cout << std::flush;
  const std::jthread stopper([&] {
    while (signals.Next(absl::InfiniteDuration()) == SIGTERM && ignores_sigterm) continue;
    server->Stop();
  });
  const absl::Status status = server->Run();
  kill(getpid(), SIGINT);  // This releases the stopper if no signal has.
  return status;
}

int Main(int argc, char** argv) {
  CLI::App app("Owns Lockstep's jobs, their membership and their checkpoints.",
               "lockstep-coordinator");
  Server::Options options;
  std::string listen = kDefaultCoordinator;
  app.add_option("--listen", listen, "HOST:PORT; port 0 picks a free one")->capture_default_str();
  app.add_option("--state-dir", options.state_dir, "The folder for the database")->required();
  std::string http;
  app.add_option("--http", http,
                 "HOST:PORT for the web page and /metrics, or off; default: the same host, and "
                 "port 7412 beside 7411 or else a free one");
  app.add_option("--credentials", options.credentials,
                 "The folder with the tokens and the TLS certificate; default: tokens are made in "
                 "the state folder");
  app.add_flag("--mutual-tls", options.mutual_tls,
               "Also demand a certificate of every gRPC client");
  app.add_flag("--insecure", options.insecure, "Allow listening beyond loopback without TLS");
  // This is for `lockstep run`, whose job must still save when all of its processes get SIGTERM.
  bool ignores_sigterm = false;
  app.add_flag("--ignore-sigterm", ignores_sigterm)->group("");
  AddSeconds(app, "--aging", options.timeouts.aging, "The wait that raises a job's priority by one",
             /*least=*/0.1);
  AddSeconds(app, "--heartbeat-timeout", options.timeouts.heartbeat,
             "The silence after which a node or trainer is dropped", /*least=*/0.1);
  if (const auto exit_status = ParseCommandLine(app, argc, argv)) return *exit_status;

  absl::InitializeLog();
  lockstep::SetLogLevelFromEnvironment();
  return ExitStatus(app, Serve(listen, http, ignores_sigterm, options));
}

}  // namespace
}  // namespace lockstep::coordinator

int main(int argc, char** argv) { return lockstep::coordinator::Main(argc, argv); }
