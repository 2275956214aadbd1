#include "coordinator/core/job/arguments.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "common/base/messages.h"
#include "common/base/text.h"

namespace lockstep::coordinator {
namespace {

constexpr size_t kShownCommandBytes = 4 << 10;
constexpr size_t kShownSettingBytes = 256;
// These two bound the line in JobStatus.arguments, and one argument in it.
constexpr size_t kArgumentsLineBytes = 100;
constexpr size_t kOneArgumentBytes = 44;
constexpr char kHidden[] = "***";

// The other keys say where and when a job runs, or may hold secrets.
constexpr auto kShownKeys = std::to_array<std::string_view>(
    {"model", "data", "optimizer", "schedule", "epochs", "max_steps", "global_batch", "micro_batch",
     "seed", "reproducible", "shuffle", "drop_last", "precision", "clip_grad_norm", "recut",
     "bf16_gradients", "init_from", "init_skip", "resume_from"});

bool NamesSecret(std::string_view name) {
  const std::string letters =
      absl::StrReplaceAll(absl::AsciiStrToLower(name), {{"-", ""}, {"_", ""}});
  return std::ranges::any_of(
      std::array{"token", "secret", "password", "passwd", "apikey", "accesskey", "secretkey"},
      [&](const char* ending) { return letters.ends_with(ending); });
}

// Hides the login in SCHEME://USER:SECRET@HOST.
std::string HideLogin(std::string_view word) {
  const size_t scheme = word.find("://");
  if (scheme == std::string_view::npos) return std::string(word);
  const size_t host = scheme + 3;
  const size_t at = word.substr(0, word.find('/', host)).rfind('@');
  if (at == std::string_view::npos || at < host) return std::string(word);
  return absl::StrCat(word.substr(0, host), kHidden, word.substr(at));
}

// Hides a login, and the secret in NAME=SECRET.
std::string HideSecretWithin(std::string_view word) {
  for (size_t equals = word.find('='); equals != std::string_view::npos;
       equals = word.find('=', equals + 1)) {
    if (NamesSecret(word.substr(0, equals).substr(equals - std::min<size_t>(equals, 16))))
      return HideLogin(word.substr(0, equals + 1)) + kHidden;
  }
  return HideLogin(word);
}

bool IsSecretFlag(std::string_view word) {
  return word.starts_with('-') && !absl::StrContains(word, '=') && NamesSecret(word);
}

// Leaves out the middle of a long text, since two paths often differ only at their ends.
std::string Abridged(std::string_view text, size_t limit) {
  if (text.size() <= limit) return std::string(text);
  const auto boundary = [&](size_t at) {
    while (at > 0 && (static_cast<uint8_t>(text[at]) & 0xC0U) == 0x80) --at;
    return at;
  };
  const size_t half = (limit - 3) / 2;
  return absl::StrCat(text.substr(0, boundary(half)), "...",
                      text.substr(boundary(text.size() - half)));
}

struct Arguments {
  // This is the script, the module, the program or the kind of built-in model.
  std::string program;
  // An item is a flag with its values, another argument, or a setting as KEY=VALUE.
  std::vector<std::string> items;
};

bool IsFlag(std::string_view word) {
  return word.size() > 1 && word[0] == '-' && !absl::ascii_isdigit(word[1]) && word[1] != '.';
}

Arguments ArgumentsOf(const v1::JobStatus& job) {
  std::vector<std::string_view> words;
  for (const std::string& word : job.command()) {
    for (const std::string_view piece : absl::StrSplit(word, ' ', absl::SkipEmpty()))
      words.push_back(piece);
  }
  Arguments arguments;
  auto program = std::ranges::find_if(words, [](std::string_view word) {
    return word == "-m" || word.ends_with(".py") || word.ends_with(".sh");
  });
  if (program != words.end() && *program == "-m") ++program;
  if (program == words.end()) program = words.begin();
  if (program != words.end()) arguments.program = program->substr(program->rfind('/') + 1);
  bool in_flag = false;
  for (auto word = std::ranges::next(program, 1, words.end()); word != words.end(); ++word) {
    const bool assigns = absl::StrContains(*word, '=');
    if (in_flag && !IsFlag(*word) &&
        (!assigns || !absl::StrContains(arguments.items.back(), ' '))) {
      absl::StrAppend(&arguments.items.back(), " ", *word);
    } else {
      arguments.items.emplace_back(*word);
      in_flag = IsFlag(*word) && !assigns;
    }
  }
  for (const auto& [key, value] : std::map(job.settings().begin(), job.settings().end())) {
    if (key == "model.kind") {
      arguments.program = value;
    } else {
      arguments.items.push_back(absl::StrCat(key, "=", value));
    }
  }
  return arguments;
}

// A Sweep counts the jobs that have the same program, and those of them that have each item.
struct Sweep {
  int jobs = 0;
  std::unordered_map<std::string_view, int> jobs_with;

  bool Varies() const {
    return std::ranges::any_of(jobs_with, [&](const auto& item) { return item.second < jobs; });
  }
};

std::string ArgumentsLine(const Arguments& arguments, const Sweep& sweep, bool with_shared) {
  const std::vector<std::string>& items = arguments.items;
  const auto count = [&](size_t index) { return sweep.jobs_with.at(items[index]); };
  std::vector<size_t> by_rarity(items.size());
  std::iota(by_rarity.begin(), by_rarity.end(), 0);
  std::erase_if(by_rarity,
                [&](size_t index) { return !with_shared && count(index) == sweep.jobs; });
  std::ranges::stable_sort(by_rarity, {}, count);

  std::string line = Abridged(arguments.program, kOneArgumentBytes);
  std::map<size_t, std::string> shown;
  for (size_t bytes = line.size(); const size_t index : by_rarity) {
    std::string item = Abridged(items[index], kOneArgumentBytes);
    bytes += item.size() + 1;
    if (bytes > kArgumentsLineBytes) break;
    shown.emplace(index, std::move(item));
  }
  for (const auto& [index, item] : shown) absl::StrAppend(&line, " ", item);
  return shown.size() < by_rarity.size() ? line + " ..." : line;
}

}  // namespace

std::string HideSecrets(std::string_view line) {
  std::string shown;
  const char* copied = line.begin();
  bool follows_flag = false;
  for (const std::string_view word :
       absl::StrSplit(line, absl::ByAnyChar(" \t\r\n"), absl::SkipEmpty())) {
    if (word == "\\") continue;
    shown.append(copied, word.begin()).append(follows_flag ? kHidden : HideSecretWithin(word));
    copied = word.end();
    follows_flag = IsSecretFlag(word);
  }
  return shown.append(copied, line.end());
}

v1::JobStatus DescribeSpec(const v1::JobSpec& spec) {
  v1::JobStatus status;
  size_t bytes = 0;
  for (bool follows_flag = false; const std::string& word : spec.command()) {
    const bool is_secret = follows_flag && !word.starts_with("--");
    const std::string shown = is_secret ? kHidden : HideSecrets(word);
    follows_flag = IsSecretFlag(word);
    if (bytes + shown.size() > kShownCommandBytes) {
      status.add_command(Clipped(shown, kShownCommandBytes - std::min(bytes, kShownCommandBytes)) +
                         "...");
      break;
    }
    status.add_command(shown);
    bytes += shown.size() + 1;
  }
  for (const auto& [key, value] : Flatten(spec)) {
    if (std::ranges::count(kShownKeys, key.substr(0, key.find('.'))) > 0)
      (*status.mutable_settings())[key] = Abridged(HideSecretWithin(value), kShownSettingBytes);
  }
  return status;
}

void CompareArguments(v1::GetStatusResponse& status) {
  std::vector<Arguments> all;
  for (const v1::JobStatus& job : status.jobs()) all.push_back(ArgumentsOf(job));
  std::map<std::string_view, Sweep> sweeps;
  for (const Arguments& arguments : all) {
    Sweep& sweep = sweeps[arguments.program];
    ++sweep.jobs;
    for (const std::string_view item :
         std::unordered_set<std::string_view>(arguments.items.begin(), arguments.items.end())) {
      ++sweep.jobs_with[item];
    }
  }
  for (size_t index = 0; v1::JobStatus& job : *status.mutable_jobs()) {
    const Arguments& arguments = all[index++];
    const Sweep& sweep = sweeps.at(arguments.program);
    job.set_arguments(ArgumentsLine(arguments, sweep, !job.command().empty() && !sweep.Varies()));
  }
}

}  // namespace lockstep::coordinator
