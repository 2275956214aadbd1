#include "client/job/job_flags.h"

#include <filesystem>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "client/job/torchrun_flags.h"
#include "client/output/json.h"

namespace lockstep::client {
namespace {

// Adds a flag for the job key that holds a path or a URL. Unlike the key's, the flag's path starts
// at the current folder.
void AddLocationFlag(CLI::App& app, const std::string& flag, const std::string& key,
                     std::vector<std::string>& overrides, const std::string& description) {
  const auto set = [&overrides, key](const std::string& location) {
    std::error_code ignored;
    const bool stays =
        location.empty() || location.starts_with("~/") || absl::StrContains(location, "://");
    overrides.push_back(absl::StrCat(
        key, "=", stays ? location : std::filesystem::absolute(location, ignored).string()));
  };
  app.add_option_function<std::string>(flag, set, description)->type_name("PATH");
}

void AddFirstStateFlags(CLI::App& app, std::vector<std::string>& overrides) {
  app.add_flag_callback(
      "--allow-changes", [&overrides] { overrides.emplace_back("allow_changes=true"); },
      "Resume although the rate, the batch size, the data or other settings have changed");
  AddLocationFlag(app, "--resume-from", "resume_from", overrides,
                  "Go on from this checkpoint, with its optimizer and position");
  AddLocationFlag(app, "--init-from", "init_from", overrides,
                  "Take the first weights from a checkpoint, or a .safetensors or .pt file");
  app.add_option_function<std::string>(
         "--init-skip",
         [&overrides, patterns = std::vector<std::string>()](const std::string& pattern) mutable {
           patterns.push_back(pattern);
           overrides.push_back("init_skip=" + DumpJson(patterns));
         },
         "Leave this module or tensor out of --init-from, such as a new head; may be repeated")
      ->trigger_on_parse();
}

}  // namespace

void AddJobFlags(CLI::App& app, JobOptions& job, bool& fresh) {
  app.add_option("file", job.target,
                 "A job file, after which -- passes arguments to its command; or a Python "
                 "script, which gets all that follows")
      ->required();
  AddSetFlag(app, job.overrides);
  AddTorchrunFlags(app, job);
  app.add_flag_callback(
      "--snapshots", [&overrides = job.overrides] { overrides.emplace_back("snapshots=true"); },
      "Keep snapshots of an unchanged torchrun script, and resume from them");
  app.add_flag("--fresh", fresh,
               "Start over; existing checkpoints stay, and snapshots are replaced");
  AddFirstStateFlags(app, job.overrides);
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
  bool is_command = EnvironmentNamesJobKind();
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
      is_command |= option != nullptr && NamesJobKind(*option);
      if (option == nullptr) option = app.get_option_no_throw(*word);
      if (option != nullptr && option->get_items_expected_max() > 0 && word + 1 < words.end())
        ++word;
    } else if (command == &app) {
      if (*word != "run" && *word != "submit") break;
      command = app.get_subcommand(*word);
    } else if (!std::exchange(has_job, true) && (is_command || IsScript(*word))) {
      // torchrun's parser consumes one "--", which stands either before the script or next to it.
      const bool consumes = !saw_separator && word + 1 < words.end() && word[1] == "--";
      job_arguments.assign(word + (consumes ? 2 : 1), words.end());
      return static_cast<int>(word + 1 - words.begin());
    }
  }
  return static_cast<int>(words.size());
}

}  // namespace lockstep::client
