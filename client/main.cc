#include <map>
#include <span>

#include <absl/log/initialize.h>

#include "client/commands/commands.h"
#include "client/commands/completion.h"
#include "client/job/job_file.h"
#include "client/job/torchrun_flags.h"
#include "common/base/command_line.h"
#include "common/base/logging.h"
#include "common/net/protocol.h"

namespace lockstep::client {
namespace {

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(0, 1);
    app_.fallthrough();  // So --coordinator may come before or after the command.
    app_.add_option("--coordinator", arguments_.coordinator, "HOST:PORT")
        ->envname(kCoordinatorVariable)
        ->capture_default_str();
    app_.add_option("--credentials", arguments_.credentials,
                    "The folder with a token and the TLS files; LOCKSTEP_TOKEN overrides the token")
        ->envname(kCredentialsVariable);
    app_.footer(
        "Exit status: 0 success, 1 failure, 2 wrong usage, 3 no coordinator, 4 token refused, 124 "
        "time is up.");
    AddStarting();
    AddWatching();
    AddSteering();
    AddCheckpoints();
    AddSetup();
  }

  int Execute(int argc, char** argv) {
    if (argc > 1 && std::string_view(argv[1]) == kCompleteWord) {
      app_.parse(1, argv);  // For what the environment says.
      Complete(app_, std::vector<std::string>(argv + 2, argv + argc), arguments_);
      return 0;
    }
    const int own = SplitOffRest({argv, argv + argc});
    for (const std::string_view word : std::span(argv, own)) {
      // That is what an unset shell variable gives, and CLI11 would take the next word instead.
      if (word.starts_with("--") && word.find('=') == word.size() - 1) {
        std::cerr << "lockstep: " << word << " has no value; give one, or leave it out\n";
        return kExitUsage;
      }
    }
    if (const auto exit_status = ParseCommandLine(app_, own, argv)) return *exit_status;
    if (app_.get_subcommands().empty()) {
      std::cerr << app_.help();
      return kExitUsage;
    }
    absl::InitializeLog();
    lockstep::SetLogLevelFromEnvironment();
    const absl::StatusOr<int> result =
        commands_.at(app_.get_subcommands()[0]->get_name())(arguments_);
    if (result.ok()) return *result;
    const int usual = ExitStatus(app_, result.status());
    return ExitStatusOf(result.status()).value_or(usual);
  }

 private:
  using Command = absl::StatusOr<int> (*)(const Arguments&);

  void AddStarting() {
    CLI::App& run =
        Add("run", "Train a job on this machine, resuming it if it has a checkpoint", RunCommand);
    AddJobFile(run);
    run.add_option("-w,--workers", arguments_.workers,
                   "Trainers; default: one per GPU or core, within the job's range")
        ->check(CLI::Range(1, 4096));
    run.add_option("--device", arguments_.device, "auto takes GPUs if there are any")
        ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
        ->capture_default_str();
    run.get_option("--workers")->excludes("--nproc-per-node");
    AddTensorBoard(run);
    AddJson(run, "Print one event per line");

    CLI::App& submit =
        Add("submit", "Give a job to the coordinator, and print its id", SubmitCommand);
    AddJobFile(submit);
    submit.add_option("--request-id", arguments_.request_id,
                      "Submitting again with the same one makes no second job");
    AddJson(submit);
  }

  void AddWatching() {
    group_ = "Watching";
    AddJson(Add("list", "List the jobs, and what each waits for", ListCommand));
    AddJson(Add("nodes", "List the nodes", NodesCommand));

    CLI::App& status = Add("status", "Show one job, or all jobs and nodes", StatusCommand);
    AddJob(status)->required(false);
    AddJson(status);

    CLI::App& watch = Add("watch", "Follow a job to its end; exits 0 if it succeeds", WatchCommand);
    AddJob(watch);
    watch.add_option("--since", arguments_.since, "Begin after the event with this seq")
        ->check(CLI::NonNegativeNumber);
    AddTensorBoard(watch);
    AddJson(watch, "Print one event per line");

    CLI::App& wait = Add("wait", "Wait for a job to end; exits 0 if it succeeds", WaitCommand);
    AddJob(wait);
    wait.add_option("--for", arguments_.awaited, "Wait for this state instead")
        ->check(CLI::IsMember({"running", "waiting", "paused"}));
    wait.add_option("--timeout", arguments_.timeout, "Give up after so many seconds")
        ->check(CLI::Range(0.0, 1e9).description(""));
    AddJson(wait);

    CLI::App& events =
        Add("events", "List a job's changes of membership, and what each cost", EventsCommand);
    AddJob(events);
    events.add_flag("-f,--follow", arguments_.follow, "Go on until the job ends");
    AddJson(events, "Print one event per line");

    CLI::App& logs = Add("logs", "Print what a job's trainers printed", LogsCommand);
    AddJob(logs);
    logs.add_flag("-f,--follow", arguments_.follow, "Go on until the job ends");
    logs.add_option("--rank", arguments_.rank, "Only this rank's lines")
        ->check(CLI::NonNegativeNumber);
    logs.add_option("--tail", arguments_.tail, "Begin so many of the job's lines before the end")
        ->check(CLI::Range(1, 1'000'000'000).description(""));
    AddJson(logs, "Print one object per line");

    CLI::App& profile =
        Add("profile", "Show where a running job's steps spend their time", ProfileCommand);
    AddJob(profile);
    profile.add_option("--steps", arguments_.steps, "Average over at most this many of the latest")
        ->check(CLI::PositiveNumber)
        ->capture_default_str();
    profile.add_option("--trace", arguments_.output,
                       "Also write those steps to a file that Perfetto opens");
    profile.add_flag("--force", arguments_.force, "Replace that file if it exists");
    AddJson(profile);
  }

  void AddSteering() {
    group_ = "Steering";
    CLI::App& scale = Add("scale", "Change how many slots a job uses", ScaleCommand);
    AddJob(scale);
    scale.add_option("--min", arguments_.min, "With fewer trainers the job saves and waits");
    scale.add_option("--max", arguments_.max, "The job grows into free slots up to here");
    AddJson(scale);

    CLI::App& pause = Add("pause", "Save a job and free its slots", PauseCommand);
    AddJob(pause);
    AddJson(pause);

    CLI::App& resume = Add("resume", "Put a paused job back into the queue", ResumeCommand);
    AddJob(resume);
    AddJson(resume);

    CLI::App& drain =
        Add("drain", "Move trainers off a node, and keep new ones away", DrainCommand);
    drain.add_option("node", arguments_.node, "The worker's name")->required();
    drain.add_flag("--undo", arguments_.undo, "Let the node take trainers again");
    AddJson(drain);

    CLI::App& cancel = Add("cancel", "Save a job and stop it", CancelCommand);
    AddJob(cancel);
    cancel.add_flag("--now", arguments_.now, "Stop without saving");
    AddJson(cancel);
  }

  void AddCheckpoints() {
    group_ = "Checkpoints";
    CLI::App& list =
        Add("checkpoints", "List a job's checkpoints, and verify them", CheckpointsCommand);
    AddSource(list);
    list.add_flag("--no-verify", arguments_.unverified, "Read the manifests alone");

    CLI::App& save = Add("export", "Write out a checkpoint's model", ExportCommand);
    AddSource(save);
    save.add_option("output,-o,--output", arguments_.output,
                    "A .safetensors or .pt file; or a folder, which also gets the checkpoint's "
                    "extra files. Default: a folder named after the tag or step");
    CLI::Option* step = save.add_option("--step", arguments_.step,
                                        "The checkpoint of this step; default: the newest");
    save.add_option("--tag", arguments_.tag, "The newest checkpoint with this tag")->excludes(step);
    save.add_flag("--force", arguments_.force, "Replace the output if it exists");
  }

  void AddSetup() {
    group_ = "Setting up";
    CLI::App& doctor =
        Add("doctor", "Check whether this machine is fit to be a worker", DoctorCommand);
    doctor.add_option("--device", arguments_.device, "With cuda, it fails without a GPU")
        ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
        ->capture_default_str();
    doctor.add_option("--advertise", arguments_.advertise, "As for lockstep-worker");
    AddJson(doctor);

    CLI::App& selftest =
        Add("selftest", "Show that Lockstep works on this machine's GPUs, and how fast",
            SelftestCommand);
    selftest.add_option("part", arguments_.part, "Default: all three")
        ->check(CLI::IsMember({"works", "recovers", "figures"}));
    selftest.add_option("--device", arguments_.device, "cpu rehearses it with small models")
        ->check(CLI::IsMember({"cuda", "cpu"}));
    AddJson(selftest, "Print one result per line");

    CLI::App& credentials =
        Add("credentials", "Make a cluster's certificates and tokens, or rotate its tokens",
            CredentialsCommand);
    credentials.add_option("folder", arguments_.output, "Where they are kept")->required();
    CLI::Option* host =
        credentials
            .add_option("--host", arguments_.hosts,
                        "A name or address by which the coordinator is reached; may be repeated")
            ->allow_extra_args(false);
    CLI::Option* rotate =
        credentials.add_flag("--rotate", arguments_.rotate, "Add a new token for each role")
            ->excludes(host);
    credentials
        .add_flag("--retire", arguments_.retire, "Remove the tokens that --rotate has replaced")
        ->excludes(host, rotate);
    AddJson(credentials);

    Add("completion", "Print the completion script for a shell",
        [](const Arguments& arguments) -> absl::StatusOr<int> {
          std::cout << CompletionScript(arguments.output);
          return 0;
        })
        .add_option("shell", arguments_.output)
        ->check(CLI::IsMember({"bash", "zsh", "fish"}))
        ->required();
  }

  // Takes the words that are meant for the job's command, and returns how many come before them.
  int SplitOffRest(const std::vector<std::string>& words) {
    const CLI::App* command = &app_;
    bool has_job = false;
    bool runs_anything = false;
    bool separated = false;
    for (auto word = words.begin() + 1; word < words.end(); ++word) {
      if (*word == "--" && has_job) {
        arguments_.rest.assign(word + 1, words.end());
        return static_cast<int>(word - words.begin());
      }
      if (*word == "--") {
        separated = true;
      } else if (word->starts_with('-')) {
        const CLI::Option* option = command->get_option_no_throw(*word);
        runs_anything |= option != nullptr &&
                         (option->check_lname("module") || option->check_lname("no-python"));
        if (option == nullptr) option = app_.get_option_no_throw(*word);
        if (option != nullptr && option->get_items_expected_max() > 0 && word + 1 < words.end())
          ++word;
      } else if (command == &app_) {
        if (*word != "run" && *word != "submit") break;
        command = app_.get_subcommand(*word);
      } else if (!std::exchange(has_job, true) && (runs_anything || IsScript(*word))) {
        // torchrun's parser consumes one "--", which stands either before the script or next to it.
        const bool consumes = !separated && word + 1 < words.end() && word[1] == "--";
        arguments_.rest.assign(word + (consumes ? 2 : 1), words.end());
        return static_cast<int>(word + 1 - words.begin());
      }
    }
    return static_cast<int>(words.size());
  }

  CLI::App& Add(const std::string& name, const std::string& description, Command command) {
    commands_[name] = command;
    return *app_.add_subcommand(name, description)->group(group_);
  }

  void AddSource(CLI::App& command) {
    command
        .add_option("source", arguments_.job,
                    "A job's id or name, a job file, a script, or a checkpoint folder")
        ->required();
    AddOverrides(command);
    AddJson(command);
  }

  void AddTensorBoard(CLI::App& command) {
    command.add_option("--tensorboard", arguments_.tensorboard,
                       "Also write TensorBoard's event files into this folder");
  }

  CLI::Option* AddJob(CLI::App& command) {
    return command.add_option("job", arguments_.job, "The job's id or name")->required();
  }

  void AddJobFile(CLI::App& command) {
    command
        .add_option("file", arguments_.job,
                    "A job file, after which -- passes arguments to its command; or a Python "
                    "script, which gets all that follows")
        ->required();
    AddOverrides(command);
    TorchrunFlags(command, arguments_).Add();
    command.add_flag("--fresh", arguments_.fresh,
                     "Start over, and leave existing checkpoints as they are");
  }

  void AddOverrides(CLI::App& command) {
    // As a list option, CLI11 would split a value such as [1, 2] and take the words after it too.
    command
        .add_option_function<std::string>(
            "--set",
            [this](const std::string& assignment) { arguments_.overrides.push_back(assignment); },
            "Override a key of the job file, as in optimizer.lr=0.01; may be repeated")
        ->trigger_on_parse();
  }

  void AddJson(CLI::App& command, const std::string& effect = "Print one object") {
    command.add_flag("--json", arguments_.json, effect + ", as JSON");
  }

  CLI::App app_{"Elastic data-parallel training for PyTorch models.", "lockstep"};
  Arguments arguments_{.coordinator = kDefaultCoordinator};
  std::map<std::string, Command> commands_;
  std::string group_ = "Starting";
};

}  // namespace
}  // namespace lockstep::client

int main(int argc, char** argv) { return lockstep::client::CommandLine().Execute(argc, argv); }
