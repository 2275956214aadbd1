#pragma once

#include <string>

#include <CLI/CLI.hpp>
#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include "client/commands/commands.h"

namespace lockstep::client {

// Gives `run` or `submit` the flags of torchrun, so that its command lines carry over.
class TorchrunFlags {
 public:
  // `arguments` must outlive `command`.
  TorchrunFlags(CLI::App& command, Arguments& arguments)
      : command_(command), arguments_(arguments) {}

  void Add() {
    Take("nproc-per-node", arguments_.nproc_per_node,
         "Trainers on each node: a number, or for run auto, cpu or gpu")
        ->check((CLI::IsMember({"auto", "cpu", "gpu"}) | CLI::Range(1, 4096)).description(""));
    Take("nnodes", arguments_.nnodes, "N or MIN:MAX; more than one needs submit");
    SetKey("max-restarts", "workers.max_restarts")
        ->check(CLI::Range(0, 1'000'000'000).description(""));
    SetKey("shutdown-timeout", "workers.grace")->check(CLI::Range(0.0, 1e9).description(""));
    SetKey("master-port", "torchrun.master_port")->check(CLI::Range(0, 65535).description(""));
    SetKey("rdzv-id", "torchrun.rdzv_id");
    SetKey("role", "torchrun.role");
    CLI::Option* module =
        SetEntry("-m,--module", Entry::kModule, "Run a module, as python -m does");
    SetEntry(Spellings("no-python"), Entry::kProgram, "Run a program instead of a script")
        ->excludes(module);

    // These say how torchrun's agents meet and watch, and there are none.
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
    Finish(command_.add_option_function<std::string>(Spellings("node-rank"), check_rank),
           "node-rank")
        ->group("");

    constexpr char kLogs[] =
        "every line comes with its node and rank, and 'lockstep logs --rank' picks one";
    for (const char* name :
         {"log-dir", "redirects", "tee", "local-ranks-filter", "logs-specs",
          "duplicate-stdout-filters", "duplicate-stderr-filters", "log-line-prefix-template"}) {
      Refuse(name, kLogs);
    }
    Refuse("local-addr", "give lockstep-worker --advertise");
    for (const char* name : {"run-path", "numa-binding", "event-log-handler", "signals-to-handle",
                             "virtual-local-rank", "print-completion"}) {
      Refuse(name, "leave it out");
    }
  }

 private:
  static std::string Spellings(const std::string& name) {
    const std::string other = absl::StrReplaceAll(name, {{"-", "_"}});
    std::string spellings = other == name ? "--" + name : absl::StrCat("--", name, ",--", other);
    // torchrun takes any abbreviation, and these two are common.
    if (name == "nnodes") spellings += ",--nnode";
    if (name == "nproc-per-node") spellings += ",--nproc";
    return spellings;
  }

  // Operators such as Kubeflow's pass the flags in these.
  static std::string Variable(const std::string& name) {
    return "PET_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}}));
  }

  static CLI::Option* Finish(CLI::Option* option, const std::string& name) {
    return option->group(kGroup)
        ->envname(Variable(name))
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }

  CLI::Option* Take(const std::string& name, std::string& target, const std::string& description) {
    return Finish(command_.add_option(Spellings(name), target, description), name);
  }

  CLI::Option* SetKey(const std::string& name, const std::string& key) {
    const auto set = [&overrides = arguments_.overrides, key](const std::string& value) {
      overrides.push_back(absl::StrCat(key, "=", value));
    };
    return Finish(command_.add_option_function<std::string>(Spellings(name), set, "Sets " + key),
                  name);
  }

  CLI::Option* SetEntry(const std::string& names, Entry entry, const std::string& description) {
    return command_
        .add_flag_callback(
            names, [&target = arguments_.entry, entry] { target = entry; }, description)
        ->group(kGroup);
  }

  void Refuse(const std::string& name, const std::string& advice) {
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
  Arguments& arguments_;
};

}  // namespace lockstep::client
