#include "client/job/torchrun_flags.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "client/output/json.h"
#include "common/job/torchrun_settings.h"

namespace lockstep::client {
namespace {

constexpr std::array kKindFlags{"module", "no-python", "run-path"};

// Operators such as Kubeflow's pass torchrun's flags as PET_ variables.
std::string PetName(const std::string& flag) {
  return "PET_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag, {{"-", "_"}}));
}

// Returns the names of a flag as CLI11 takes them: with dashes, and with underscores.
std::string Spellings(const std::string& name) {
  const std::string other = absl::StrReplaceAll(name, {{"-", "_"}});
  std::string spellings = other == name ? "--" + name : absl::StrCat("--", name, ",--", other);
  if (name == "module" || name == "redirects" || name == "tee")
    absl::StrAppend(&spellings, ",-", name.substr(0, 1));
  // torchrun takes any abbreviation, and these two are common.
  if (name == "nnodes") spellings += ",--nnode";
  if (name == "nproc-per-node") spellings += ",--nproc";
  return spellings;
}

// These functions turn a flag's value into a job key's, or throw.

std::string AsStreams(const std::string& flag, const std::string& value) {
  if (StreamsOf(value, 0)) return value;
  throw CLI::ValidationError(absl::StrCat("--", flag, " is '", value, "'; ", kStreamsRule));
}

std::string AsSignals(const std::string& flag, const std::string& value) {
  if (ParseSignals(value)) return value;
  throw CLI::ValidationError(absl::StrCat("--", flag, " is '", value, "'; ", kSignalsRule));
}

std::string AsRanks(const std::string& flag, const std::string& value) {
  std::vector<int> ranks;
  for (const std::string_view word : absl::StrSplit(value, ',')) {
    if (absl::SimpleAtoi(word, &ranks.emplace_back()) && ranks.back() >= 0) continue;
    throw CLI::ValidationError(
        absl::StrCat("--", flag, " is '", value, "'; give local ranks, as in 0,1"));
  }
  return DumpJson(ranks);
}

// Commas separate the filters, and two in a row stand for one within a filter.
std::string AsFilters(const std::string& /*flag*/, const std::string& value) {
  std::vector<std::string> filters(1);
  for (size_t i = 0; i < value.size(); ++i) {
    if (value.compare(i, 2, ",,") == 0) {
      filters.back() += value[++i];
    } else if (value[i] == ',') {
      filters.emplace_back();
    } else {
      filters.back() += value[i];
    }
  }
  return DumpJson(filters);
}

// A relative path in a job key would start at the job file's folder.
std::string AsPath(const std::string& /*flag*/, const std::string& value) {
  std::error_code ignored;
  return std::filesystem::absolute(value, ignored);
}

class TorchrunFlags {
 public:
  TorchrunFlags(CLI::App& command, JobOptions& job) : command_(command), job_(job) {}

  void AddForProcesses() {
    AddValue("nproc-per-node", job_.nproc_per_node,
             "Trainers on each node: a number, or for run auto, cpu or gpu")
        ->check((CLI::IsMember({"auto", "cpu", "gpu"}) | CLI::Range(1, 4096)).description(""));
    AddOverride("max-restarts", "workers.max_restarts")
        ->check(CLI::Range(0, 1'000'000'000).description(""));
    AddOverride("shutdown-timeout", "workers.grace")->check(CLI::Range(0.0, 1e9).description(""));
    AddOverride("role", "torchrun.role");
    AddOverride("signals-to-handle", "torchrun.signals_to_handle", AsSignals);
    AddOverride("numa-binding", "torchrun.numa_binding");
    AddSwitch("virtual-local-rank", "Sets torchrun.virtual_local_rank",
              [&job = job_] { job.overrides.emplace_back("torchrun.virtual_local_rank=true"); });
    AddKind("module", JobKind::kModule, "Run a module, as python -m does");
    AddKind("no-python", JobKind::kProgram, "Run a program instead of a script");
    AddKind("run-path", JobKind::kScript, "Run a script, whatever its name, in Lockstep's Python");
  }

  void AddForNodes() {
    NodeFlags& nodes = job_.nodes;
    AddValue("nnodes", nodes.nnodes, "N or MIN:MAX; with more than one, give run on each node");
    AddValue("node-rank", nodes.node_rank, "This node's place, from 0")
        ->check(CLI::Range(0, 1'000'000'000).description(""));
    AddValue("master-addr", nodes.master_addr, "The address of node 0");
    AddValue("master-port", nodes.master_port,
             "The port at which the nodes meet; for one node, sets torchrun.master_port")
        ->check(CLI::Range(0, 65535).description(""));
    AddValue("rdzv-backend", nodes.rdzv_backend, "static, or c10d for nodes without ranks");
    AddValue("rdzv-endpoint", nodes.rdzv_endpoint, "The HOST:PORT at which the nodes meet");
    AddValue("rdzv-id", nodes.rdzv_id, "Sets torchrun.rdzv_id");
    AddValue("rdzv-conf", nodes.rdzv_conf, "KEY=VALUE,..., such as timeout=60");
    AddValue("local-addr", nodes.local_addr, "The address at which the others reach this node");
    AddSwitch("standalone", "Use this machine alone", [&nodes] { nodes.standalone = true; });
  }

  void AddForLogs() {
    AddOverride("log-dir", "logs.dir", AsPath);
    AddOverride("redirects", "logs.redirects", AsStreams);
    AddOverride("tee", "logs.tee", AsStreams);
    AddOverride("local-ranks-filter", "logs.local_ranks", AsRanks);
    AddOverride("log-line-prefix-template", "logs.prefix");
    AddOverride("duplicate-stdout-filters", "logs.stdout_filters", AsFilters);
    AddOverride("duplicate-stderr-filters", "logs.stderr_filters", AsFilters);
  }

  // These configure the Python process of torchrun's agent, which Lockstep does not have. An empty
  // group hides a flag from --help.
  void AddForAgent() {
    for (const char* name : {"monitor-interval", "start-method", "event-log-handler"})
      WithRules(command_.add_option(Spellings(name)), name)->group("");
    const auto check_specs = [](const std::string& name) {
      if (name == "default") return;
      throw CLI::ValidationError(absl::StrCat(
          "--logs-specs is ", name,
          ", but Lockstep loads no plug-ins of torchrun's; use --log-dir, --redirects and --tee"));
    };
    command_.add_option_function<std::string>(Spellings("logs-specs"), check_specs)->group("");
    const auto refuse_completion = [](const std::string& /*shell*/) {
      throw CLI::ValidationError("--print-completion is torchrun's own; use 'lockstep completion'");
    };
    command_.add_option_function<std::string>(Spellings("print-completion"), refuse_completion)
        ->trigger_on_parse()
        ->group("");
  }

 private:
  using Converter = std::string (*)(const std::string& flag, const std::string& value);

  // As in torchrun, the flag may come from the environment, and its last use wins.
  static CLI::Option* WithRules(CLI::Option* option, const std::string& name) {
    return option->group("AS FOR TORCHRUN")
        ->envname(PetName(name))
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }

  template <typename Value>
  CLI::Option* AddValue(const std::string& name, Value& target, const std::string& description) {
    return WithRules(command_.add_option(Spellings(name), target, description), name);
  }

  // Adds a flag that stands for `--set key=VALUE`.
  CLI::Option* AddOverride(const std::string& name, const std::string& key,
                           Converter convert = nullptr) {
    const auto set = [&overrides = job_.overrides, name, key, convert](const std::string& value) {
      // For torchrun's lists and paths, an empty value is the default.
      if (value.empty() && key.starts_with("logs.")) return;
      overrides.push_back(
          absl::StrCat(key, "=", convert == nullptr ? value : convert(name, value)));
    };
    return WithRules(command_.add_option_function<std::string>(Spellings(name), set, "Sets " + key),
                     name);
  }

  void AddSwitch(const std::string& name, const std::string& description,
                 std::function<void()> turn_on) {
    WithRules(command_.add_flag_callback(Spellings(name), std::move(turn_on), description), name);
  }

  void AddKind(const std::string& name, JobKind kind, const std::string& description) {
    AddSwitch(name, description, [&job = job_, kind] {
      if (job.kind == JobKind::kModule && kind == JobKind::kProgram)
        throw CLI::ValidationError("--no-python excludes --module");
      job.kind = std::max(job.kind, kind);
    });
  }

  CLI::App& command_;
  JobOptions& job_;
};

}  // namespace

void AddTorchrunFlags(CLI::App& command, JobOptions& job) {
  TorchrunFlags flags(command, job);
  flags.AddForProcesses();
  flags.AddForNodes();
  flags.AddForLogs();
  flags.AddForAgent();
}

bool NamesJobKind(const CLI::Option& option) {
  return std::ranges::any_of(kKindFlags,
                             [&](const char* name) { return option.check_lname(name); });
}

bool EnvironmentNamesJobKind() {
  return std::ranges::any_of(kKindFlags, [](const char* name) {
    const char* text = std::getenv(PetName(name).c_str());
    bool on = false;
    return text != nullptr && absl::SimpleAtob(text, &on) && on;
  });
}

}  // namespace lockstep::client
