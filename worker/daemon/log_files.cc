#include "worker/daemon/log_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include <absl/algorithm/container.h>
#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/torchrun_settings.h"
#include "common/net/address.h"

namespace lockstep::daemon {
namespace {

namespace fs = std::filesystem;

// Several trainers append to one filtered file.
absl::StatusOr<Descriptor> OpenToAppend(const fs::path& path) {
  Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file.valid()) return FileError("create", path);
  return file;
}

bool WriteWhole(const Descriptor& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(file.get(), bytes.data(), bytes.size()));
    if (count < 0) return false;
    bytes.remove_prefix(count);
  }
  return true;
}

// Fills in $name and ${name} as Python's Template.safe_substitute() does.
std::string FillTemplate(std::string_view text, const std::map<std::string, std::string>& values) {
  std::string result;
  for (size_t dollar = 0; (dollar = text.find('$')) != std::string_view::npos;) {
    result += text.substr(0, dollar);
    text.remove_prefix(dollar + 1);
    const size_t braces = text.starts_with('{') ? 1 : 0;
    size_t end = braces;
    while (end < text.size() && (absl::ascii_isalnum(text[end]) || text[end] == '_')) ++end;
    const auto value = values.find(std::string(text.substr(braces, end - braces)));
    if (value != values.end() && (braces == 0 || text.substr(end).starts_with('}'))) {
      result += value->second;
      text.remove_prefix(end + braces);
    } else {
      result += '$';
      if (text.starts_with('$')) text.remove_prefix(1);
    }
  }
  return absl::StrCat(result, text);
}

// A trainer that recovers in place may have no group, and then its slot stands in.
int LocalRankOf(const v1::Assignment& assignment) {
  const auto& slots = assignment.local_slots();
  if (slots.empty()) return assignment.slot();
  return static_cast<int>(std::ranges::find(slots, assignment.slot()) - slots.begin());
}

std::string PrefixOf(const v1::Assignment& assignment) {
  const std::string& given = assignment.logs().prefix();
  const std::string& role = assignment.torchrun().role();
  return FillTemplate(given.empty() ? "[${role_name}${local_rank}]:" : given,
                      {{"role_name", role.empty() ? "default" : role},
                       {"local_rank", absl::StrCat(LocalRankOf(assignment))},
                       {"rank", absl::StrCat(assignment.rank())},
                       {"hostname", ValidUtf8(HostName())}});
}

absl::StatusOr<fs::path> MakeRunFolder(fs::path parent, const std::string& run) {
  if (parent.empty()) {
    ASSIGN_OR_RETURN(parent, MakeTemporaryFolder("torchelastic_"));
  }
  RETURN_IF_ERROR(CreateFolders(parent));
  std::string folder = parent / (run + "_XXXXXX");
  if (mkdtemp(folder.data()) == nullptr) return FileError("create a folder in", parent);
  return folder;
}

}  // namespace

absl::Status TrainerLogs::Write(std::string_view bytes, bool from_stderr) {
  Stream& stream = streams_.at(from_stderr ? 1 : 0);
  if (!stream.file.valid() || WriteWhole(stream.file, bytes)) return absl::OkStatus();
  const absl::Status error = FileError("write", stream.path);
  stream.file = {};
  stream.shown = true;
  return error;
}

bool TrainerLogs::Route(std::string_view line, bool from_stderr) {
  const Stream& stream = streams_.at(from_stderr ? 1 : 0);
  const auto occurs = [&](const std::string& text) { return absl::StrContains(line, text); };
  // The stream's own file is on the same disk, and Write() reports if that is full.
  if (std::ranges::any_of(stream.filters, occurs))
    WriteWhole(stream.filtered_file, absl::StrCat(stream.prefix.value_or(""), line, "\n"));
  return stream.shown;
}

absl::StatusOr<TrainerLogs> LogFolders::Open(const v1::Assignment& assignment,
                                             absl::FunctionRef<void(const fs::path&)> announce) {
  TrainerLogs logs;
  const v1::LogsSpec& spec = assignment.logs();
  // With this folder, torchrun shows everything and writes nothing.
  if (spec.dir() == "/dev/null") return logs;
  const int local_rank = LocalRankOf(assignment);
  const bool selected =
      spec.local_ranks().empty() || absl::c_linear_search(spec.local_ranks(), local_rank);
  for (TrainerLogs::Stream& stream : logs.streams_) stream.shown = selected;
  const auto names_any = [](const std::string& value) { return !value.empty() && value != "0"; };
  if (spec.dir().empty() && !names_any(spec.tee()) && !names_any(spec.redirects())) return logs;

  const std::string& rdzv_id = assignment.torchrun().rdzv_id();
  const std::string id =
      absl::StrReplaceAll(rdzv_id.empty() ? assignment.job() : rdzv_id, {{"/", "_"}});
  Run& run = runs_[JobId(assignment.job())];
  if (run.folder.empty()) {
    ASSIGN_OR_RETURN(run.folder, MakeRunFolder(spec.dir(), id));
    if (spec.dir().empty()) announce(run.folder);
  }
  // Only a group has a count of its restarts.
  int attempt_number = run.starts[local_rank]++;
  const auto count = assignment.environment().find("TORCHELASTIC_RESTART_COUNT");
  if (int restarts = 0;
      count != assignment.environment().end() && absl::SimpleAtoi(count->second, &restarts)) {
    attempt_number = restarts;
  }
  const fs::path attempt = run.folder / absl::StrCat("attempt_", attempt_number);
  logs.folder_ = attempt / absl::StrCat(local_rank);
  RETURN_IF_ERROR(CreateFolders(logs.folder_));

  const uint32_t teed = StreamsOf(spec.tee(), local_rank).value_or(0);
  const uint32_t written = teed | StreamsOf(spec.redirects(), local_rank).value_or(0);
  for (const uint32_t bit : {kStdoutBit, kStderrBit}) {
    const std::string name = bit == kStdoutBit ? "stdout.log" : "stderr.log";
    const auto& filters = bit == kStdoutBit ? spec.stdout_filters() : spec.stderr_filters();
    TrainerLogs::Stream& stream = logs.streams_.at(bit == kStdoutBit ? 0 : 1);
    if (!filters.empty()) {
      ASSIGN_OR_RETURN(stream.filtered_file, OpenToAppend(attempt / ("filtered_" + name)));
    }
    if ((written & bit) == 0) continue;
    stream.path = logs.folder_ / name;
    ASSIGN_OR_RETURN(stream.file, OpenToAppend(stream.path));
    stream.shown = selected && (teed & bit) != 0;
    if (!stream.shown) continue;
    stream.prefix = PrefixOf(assignment);
    stream.filters.assign(filters.begin(), filters.end());
  }
  return logs;
}

}  // namespace lockstep::daemon
