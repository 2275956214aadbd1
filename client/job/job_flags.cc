#include "client/job/job_flags.h"

#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

namespace lockstep::client {
namespace {

// Gives `run` or `submit` the flags of torchrun, so that a torchrun command line works unchanged.
class TorchrunFlags {
 public:
  TorchrunFlags(CLI::App& command, JobOptions& job) : command_(command), job_(job) {}

  void Add() {
    AddValue("nproc-per-node", job_.nproc_per_node,
             "Trainers on each node: a number, or for run auto, cpu or gpu")
        ->check((CLI::IsMember({"auto", "cpu", "gpu"}) | CLI::Range(1, 4096)).description(""));
    AddValue("nnodes", job_.nnodes, "N or MIN:MAX; more than one needs submit");
    AddOverride("max-restarts", "workers.max_restarts")
        ->check(CLI::Range(0, 1'000'000'000).description(""));
    AddOverride("shutdown-timeout", "workers.grace")->check(CLI::Range(0.0, 1e9).description(""));
    AddOverride("master-port", "torchrun.master_port")->check(CLI::Range(0, 65535).description(""));
    AddOverride("rdzv-id", "torchrun.rdzv_id");
    AddOverride("role", "torchrun.role");
    CLI::Option* module =
        AddKindFlag("-m,--module", JobKind::kModule, "Run a module, as python -m does");
    AddKindFlag(Spellings("no-python"), JobKind::kProgram, "Run a program instead of a script")
        ->excludes(module);

    // These configure torchrun's agents. Lockstep has none, so it accepts and ignores them. An
    // empty group hides a flag from --help.
    command_.add_flag("--standalone")->group("");
    for (const char* name : {"master-addr", "monitor-interval", "rdzv-backend", "rdzv-conf",
                             "rdzv-endpoint", "start-method"}) {
      command_.add_option(Spellings(name))
          ->group("")
          ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
    }
    const auto check_rank = [](const std::string& rank) {
      if (rank == "0") return;
      throw CLI::ValidationError(
          "--node-rank is the coordinator's to give: start a lockstep-worker on each node, and use "
          "'lockstep submit' once");
    };
    WithTorchrunRules(command_.add_option_function<std::string>(Spellings("node-rank"), check_rank),
                      "node-rank")
        ->group("");

    constexpr char kLogs[] =
        "every line comes with its node and rank, and 'lockstep logs --rank' picks one";
    for (const char* name :
         {"log-dir", "redirects", "tee", "local-ranks-filter", "logs-specs",
          "duplicate-stdout-filters", "duplicate-stderr-filters", "log-line-prefix-template"}) {
      AddUnsupported(name, kLogs);
    }
    AddUnsupported("local-addr", "give lockstep-worker --advertise");
    for (const char* name : {"run-path", "numa-binding", "event-log-handler", "signals-to-handle",
                             "virtual-local-rank", "print-completion"}) {
      AddUnsupported(name, "leave it out");
    }
  }

 private:
  // Returns the names of a flag as CLI11 takes them: with dashes, and with underscores.
  static std::string Spellings(const std::string& name) {
    const std::string other = absl::StrReplaceAll(name, {{"-", "_"}});
    std::string spellings = other == name ? "--" + name : absl::StrCat("--", name, ",--", other);
    // torchrun takes any abbreviation, and these two are common.
    if (name == "nnodes") spellings += ",--nnode";
    if (name == "nproc-per-node") spellings += ",--nproc";
    return spellings;
  }

  // Operators such as Kubeflow's pass torchrun's flags as PET_ variables.
  static std::string EnvironmentName(const std::string& name) {
    return "PET_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}}));
  }

  // As in torchrun, the flag may come from the environment, and its last use wins.
  static CLI::Option* WithTorchrunRules(CLI::Option* option, const std::string& name) {
    return option->group(kGroup)
        ->envname(EnvironmentName(name))
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }

  CLI::Option* AddValue(const std::string& name, std::string& target,
                        const std::string& description) {
    return WithTorchrunRules(command_.add_option(Spellings(name), target, description), name);
  }

  // Adds a flag that stands for `--set key=VALUE`.
  CLI::Option* AddOverride(const std::string& name, const std::string& key) {
    const auto set = [&overrides = job_.overrides, key](const std::string& value) {
      overrides.push_back(absl::StrCat(key, "=", value));
    };
    return WithTorchrunRules(
        command_.add_option_function<std::string>(Spellings(name), set, "Sets " + key), name);
  }

  CLI::Option* AddKindFlag(const std::string& names, JobKind kind, const std::string& description) {
    return command_
        .add_flag_callback(
            names, [&target = job_.kind, kind] { target = kind; }, description)
        ->group(kGroup);
  }

  void AddUnsupported(const std::string& name, const std::string& advice) {
    const std::string letter =
        name == "tee" || name == "redirects" ? absl::StrCat("-", name.substr(0, 1), ",") : "";
    const auto refuse = [=](const std::string& /*value*/) {
      throw CLI::ValidationError(
          absl::StrCat("torchrun's --", name, " is not supported: ", advice));
    };
    command_.add_option_function<std::string>(letter + Spellings(name), refuse)
        ->expected(0, 1)
        ->trigger_on_parse()
        ->group("");
  }

  static constexpr char kGroup[] = "AS FOR TORCHRUN";

  CLI::App& command_;
  JobOptions& job_;
};

}  // namespace

void AddJobFlags(CLI::App& app, JobOptions& job, bool& fresh) {
  app.add_option("file", job.target,
                 "A job file, after which -- passes arguments to its command; or a Python "
                 "script, which gets all that follows")
      ->required();
  AddSetFlag(app, job.overrides);
  TorchrunFlags(app, job).Add();
  app.add_flag_callback(
      "--snapshots", [&overrides = job.overrides] { overrides.emplace_back("snapshots=true"); },
      "Keep snapshots of an unchanged torchrun script, and resume from them");
  app.add_flag("--fresh", fresh, "Start over, and leave existing checkpoints as they are");
}

void AddSetFlag(CLI::App& app, std::vector<std::string>& overrides) {
  // If this were a list option, CLI11 would split a value such as [1, 2], and take the following
  // words too.
  app.add_option_function<std::string>(
         "--set", [&overrides](const std::string& assignment) { overrides.push_back(assignment); },
         "Override a key of the job file, as in optimizer.lr=0.01; may be repeated")
      ->trigger_on_parse();
}

int SplitOffJobArguments(const CLI::App& app, const std::vector<std::string>& words,
                         std::vector<std::string>& job_arguments) {
  const CLI::App* command = &app;
  bool has_job = false;
  bool is_module_or_program = false;
  bool saw_separator = false;
  for (auto word = words.begin() + 1; word < words.end(); ++word) {
    if (*word == "--" && has_job) {
      job_arguments.assign(word + 1, words.end());
      return static_cast<int>(word - words.begin());
    }
    if (*word == "--") {
      saw_separator = true;
    } else if (word->starts_with('-')) {
      const CLI::Option* option = command->get_option_no_throw(*word);
      is_module_or_program |=
          option != nullptr && (option->check_lname("module") || option->check_lname("no-python"));
      if (option == nullptr) option = app.get_option_no_throw(*word);
      if (option != nullptr && option->get_items_expected_max() > 0 && word + 1 < words.end())
        ++word;
    } else if (command == &app) {
      if (*word != "run" && *word != "submit") break;
      command = app.get_subcommand(*word);
    } else if (!std::exchange(has_job, true) && (is_module_or_program || IsScript(*word))) {
      // torchrun's parser consumes one "--", which stands either before the script or next to it.
      const bool consumes = !saw_separator && word + 1 < words.end() && word[1] == "--";
      job_arguments.assign(word + (consumes ? 2 : 1), words.end());
      return static_cast<int>(word + 1 - words.begin());
    }
  }
  return static_cast<int>(words.size());
}

}  // namespace lockstep::client
