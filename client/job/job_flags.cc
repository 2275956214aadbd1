#include "client/job/job_flags.h"

#include <utility>

#include "client/job/torchrun_flags.h"

namespace lockstep::client {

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
