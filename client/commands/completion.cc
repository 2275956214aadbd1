// `lockstep completion` prints a script for shell completion. The scripts only pass the words to
// `lockstep __complete`, so they never go out of date. Where that prints nothing, the shell offers
// files.

#include <set>

#include "client/commands/commands.h"
#include "common/base/text.h"

namespace lockstep::client {
namespace {

struct CompletionOptions {
  std::string shell;
};

std::string CompletionScript(const std::string& shell) {
  if (shell == "fish")
    return "complete -c lockstep -a '(lockstep __complete (commandline -opc)[2..] (commandline -ct "
           "| string collect -a))'\n";
  if (shell == "zsh") {
    return R"sh(_lockstep() {
  local -a found=(${(f)"$(lockstep __complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if ((${#found})); then compadd -a found; else _files; fi
}
compdef _lockstep lockstep
)sh";
  }
  return R"sh(_lockstep() {
  local word
  COMPREPLY=()
  while IFS= read -r word; do
    printf -v word %q "$word"
    COMPREPLY+=("$word")
  done < <(lockstep __complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _lockstep lockstep
)sh";
}

// Returns the names of the nodes, or the names and ids of the jobs. It returns none on any error.
std::vector<std::string> NamesInCluster(const ConnectionOptions& connection, bool nodes) {
  std::vector<std::string> names;
  const auto client = Client::Open(connection);
  if (!client.ok()) return names;
  (*client)->SetTimeout(absl::Seconds(1));
  const v1::GetStatusResponse status =
      (*client)->GetStatus("", /*brief=*/true).value_or(v1::GetStatusResponse());
  if (nodes) {
    for (const v1::NodeStatus& node : status.nodes()) names.push_back(node.name());
  } else {
    for (const v1::JobStatus& job : status.jobs())
      names.insert(names.end(), {job.name(), job.id()});
  }
  return names;
}

absl::StatusOr<int> CompletionCommand(const CompletionOptions& options,
                                      const GlobalOptions& /*global*/) {
  std::cout << CompletionScript(options.shell);
  return 0;
}

}  // namespace

void AddCompletionCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("completion", "Print the completion script for a shell", CompletionCommand);
  app.add_option("shell", options.shell)->check(CLI::IsMember({"bash", "zsh", "fish"}))->required();
}

void PrintCompletions(CLI::App& app, std::span<const std::string> words,
                      ConnectionOptions connection) {
  if (words.empty()) return;
  const CLI::App* command = &app;
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    const CLI::Option* option = command->get_option_no_throw(words[i]);
    if (option == nullptr) option = app.get_option_no_throw(words[i]);
    if (words[i].starts_with('-') && option != nullptr && option->get_items_expected_max() > 0) {
      if (++i + 1 == words.size()) return;
      if (option->check_lname("coordinator")) connection.coordinator = words[i];
      if (option->check_lname("credentials")) connection.credentials = words[i];
    } else if (const CLI::App* named = command->get_subcommand_no_throw(words[i])) {
      command = named;
    }
  }
  std::vector<std::string> candidates;
  if (words.back().starts_with('-')) {
    for (const CLI::App* owner : std::initializer_list<const CLI::App*>{command, &app}) {
      for (const CLI::Option* option : owner->get_options()) {
        if (!option->get_lnames().empty() && !option->get_group().empty())
          candidates.push_back("--" + option->get_lnames()[0]);
      }
    }
  } else if (command == &app) {
    for (const CLI::App* named : command->get_subcommands({}))
      candidates.push_back(named->get_name());
  } else if (const bool nodes = command->get_option_no_throw("node") != nullptr;
             nodes || command->get_option_no_throw("job") != nullptr) {
    candidates = NamesInCluster(connection, nodes);
  }
  for (const std::string& candidate : std::set(candidates.begin(), candidates.end())) {
    if (candidate.starts_with(words.back()) && Printable(candidate) == candidate)
      std::cout << candidate << '\n';
  }
}

}  // namespace lockstep::client
