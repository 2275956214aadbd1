#include "client/job/job_file.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "client/job/yaml_reader.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/job_spec.h"
#include "common/os/files.h"
#include "common/os/process.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

void MakeAbsolute(std::string& path, const fs::path& folder) {
  if (path.empty()) return;
  const char* home = std::getenv("HOME");
  const bool in_home = home != nullptr && path.starts_with("~/");
  // Each ".." stays, because removing it would change the meaning of a path through a link.
  fs::path absolute;
  for (const fs::path& part : in_home ? fs::path(home) / path.substr(2) : folder / path) {
    if (part != "." && !part.empty()) absolute /= part;
  }
  path = absolute;
}

void ResolvePaths(v1::JobSpec& spec, const fs::path& folder) {
  if (spec.working_dir().empty() && !spec.command().empty() && spec.code().dir().empty()) {
    spec.mutable_code()->set_dir(".");
  }
  if (spec.has_code()) MakeAbsolute(*spec.mutable_code()->mutable_dir(), folder);
  if (spec.checkpoint().dir().empty()) {
    spec.mutable_checkpoint()->set_dir("checkpoints/" + spec.name());
  }
  MakeAbsolute(*spec.mutable_working_dir(), folder);
  if (spec.has_logs()) MakeAbsolute(*spec.mutable_logs()->mutable_dir(), folder);
  for (std::string* location : {spec.mutable_checkpoint()->mutable_dir(), spec.mutable_init_from(),
                                spec.mutable_resume_from()}) {
    // A URL stays as it is, so that an unknown scheme is refused and does not become a folder
    // called "gs:".
    if (location->find("://") == std::string::npos) MakeAbsolute(*location, folder);
  }
  const auto resolve_split = [&](v1::SplitSpec& split) {
    for (std::string* path :
         {split.mutable_inputs(), split.mutable_targets(), split.mutable_text()}) {
      MakeAbsolute(*path, folder);
    }
  };
  if (spec.data().has_train()) resolve_split(*spec.mutable_data()->mutable_train());
  if (spec.data().has_eval()) resolve_split(*spec.mutable_data()->mutable_eval());
}

// Applies the overrides, makes paths absolute from the folder `base`, fills in defaults and
// validates the job. A job without a name gets `name`.
absl::Status FinishSpec(v1::JobSpec& spec, YamlReader& reader,
                        const std::vector<std::string>& overrides, const fs::path& base,
                        const std::string& name) {
  for (const std::string& assignment : overrides) RETURN_IF_ERROR(reader.Override(assignment));
  std::error_code error;
  const fs::path folder = fs::canonical(base, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot find the folder " + base.string());
  if (folder.string() != ValidUtf8(folder.string())) {
    return BadInput("the name of the folder ", ValidUtf8(folder.string()),
                    " is not UTF-8; rename it");
  }
  if (spec.name().empty()) spec.set_name(ValidUtf8(name));
  if (spec.has_code() && !spec.working_dir().empty()) {
    return BadInput(reader.Origin("code"),
                    ": a job with a working_dir ships no code; remove one of the two");
  }
  ResolvePaths(spec, folder);
  if (const auto fault = CompleteJobSpec(spec)) {
    return BadInput(reader.Origin(fault->key), ": ", fault->message);
  }
  return absl::OkStatus();
}

absl::Status AppendToCommand(v1::JobSpec& spec, const std::vector<std::string>& words) {
  for (const std::string& word : words) {
    if (word != ValidUtf8(word)) return BadInput("the argument ", ValidUtf8(word), " is not UTF-8");
    spec.add_command(word);
  }
  return absl::OkStatus();
}

// Returns the Python that runs a script. As with torchrun, it belongs to the environment that the
// launcher is installed in, which on a cluster is each worker's.
std::string Interpreter(JobKind kind, Destination destination) {
  // torchrun's --run-path always uses torchrun's own Python.
  const char* chosen = kind == JobKind::kScript ? nullptr : std::getenv("PYTHON_EXEC");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  return destination == Destination::kCluster ? "python3" : SiblingProgram("python3");
}

absl::StatusOr<v1::JobSpec> LoadScript(const JobOptions& options,
                                       const std::vector<std::string>& overrides,
                                       Destination destination) {
  fs::path script = options.target;
  if (!script.has_filename()) script = script.parent_path();  // A shell ends a folder in a slash.
  std::vector<std::string> words;
  if (options.kind != JobKind::kProgram) words.push_back(Interpreter(options.kind, destination));
  if (options.kind == JobKind::kModule) words.emplace_back("-m");
  const bool is_script = options.kind == JobKind::kFile || options.kind == JobKind::kScript;
  if (is_script && access(script.c_str(), R_OK) != 0) return FileError("read", script);
  if (destination == Destination::kCluster && options.kind != JobKind::kModule &&
      script.has_parent_path()) {
    // A script within the current folder is shipped. The workers must already have any other.
    std::error_code ignored;
    script = fs::absolute(script, ignored).lexically_normal();
    const fs::path inner = script.lexically_relative(fs::current_path(ignored));
    if (IsInnerPath(inner.string())) script = "." / inner;
  }
  words.push_back(script);
  v1::JobSpec spec;
  RETURN_IF_ERROR(AppendToCommand(spec, words));
  YamlReader reader(spec, options.target);
  // torchrun takes the defaults of two flags from these variables.
  for (const auto& [variable, key] :
       {std::pair("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "workers.grace"),
        std::pair("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "logs.prefix")}) {
    if (const char* value = std::getenv(variable); value != nullptr && *value != '\0')
      RETURN_IF_ERROR(WithContext(reader.Override(absl::StrCat(key, "=", value)), variable));
  }
  RETURN_IF_ERROR(FinishSpec(spec, reader, overrides, ".",
                             options.kind == JobKind::kModule ? script : script.stem()));
  return spec;
}

// Translates the flags of `submit` that concern the nodes into overrides. `run` sizes its job from
// the devices that it finds.
absl::StatusOr<std::vector<std::string>> ClusterOverrides(const JobOptions& options) {
  if (options.nodes.node_rank != 0) {
    return BadInput("--node-rank is ", options.nodes.node_rank,
                    ", but 'submit' is given once for the whole job; use 'lockstep run' for one "
                    "command on each node");
  }
  if (!options.nodes.local_addr.empty())
    return BadInput("--local-addr is each node's own; give it to lockstep-worker as --advertise");
  if (options.nodes.nnodes.empty() && options.nproc_per_node.empty())
    return std::vector<std::string>();
  ASSIGN_OR_RETURN(const NodeRange range, NodeRange::Parse(options.nodes.nnodes));
  int64_t each = 1;
  if (!options.nproc_per_node.empty() && !absl::SimpleAtoi(options.nproc_per_node, &each)) {
    return BadInput("--nproc-per-node is ", options.nproc_per_node,
                    ", but 'submit' needs a number, as nodes may differ");
  }
  return std::vector{absl::StrCat("workers.per_node=", each),
                     absl::StrCat("workers.min=", range.least * each),
                     absl::StrCat("workers.max=", range.most * each)};
}

}  // namespace

absl::StatusOr<NodeRange> NodeRange::Parse(const std::string& nnodes) {
  NodeRange range;
  if (nnodes.empty()) return range;
  const std::vector<std::string> ends = absl::StrSplit(nnodes, ':');
  if (ends.size() > 2 || !absl::SimpleAtoi(ends.front(), &range.least) ||
      !absl::SimpleAtoi(ends.back(), &range.most) || range.least < 1 || range.most < range.least) {
    return BadInput("--nnodes is '", ValidUtf8(nnodes), "'; give N or MIN:MAX, from 1 up");
  }
  return range;
}

bool IsScript(const fs::path& word) {
  std::error_code ignored;
  if (fs::exists(word / "__main__.py", ignored)) return true;
  if (const fs::path kind = word.extension(); !kind.empty())
    return kind == ".py" || kind == ".pyc" || kind == ".pyz";
  // A script that pip has installed has no extension, but begins with "#!".
  if (!fs::is_regular_file(word, ignored)) return false;
  const absl::StatusOr<MappedFile> file = MappedFile::Open(word);
  return file.ok() && file->bytes().starts_with("#!");
}

absl::StatusOr<v1::JobSpec> LoadJobFile(const fs::path& path,
                                        const std::vector<std::string>& overrides) {
  absl::StatusOr<std::string> read = ReadFile(path, YamlReader::kMaxBytes);
  if (absl::IsOutOfRange(read.status()))
    return BadInput(read.status().message(), "; give a job file, which is YAML, or a script");
  ASSIGN_OR_RETURN(std::string text, std::move(read));
  // YAML allows a lone carriage return to end a line, but yaml-cpp does not. It does the rest of
  // the decoding, such as of a byte order mark.
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  v1::JobSpec spec;
  YamlReader reader(spec, path);
  RETURN_IF_ERROR(reader.ReadDocument(text));
  RETURN_IF_ERROR(FinishSpec(spec, reader, overrides, ("." / path).parent_path(), path.stem()));
  return spec;
}

absl::StatusOr<v1::JobSpec> LoadJob(const JobOptions& options,
                                    const std::vector<std::string>& arguments,
                                    Destination destination) {
  std::vector<std::string> overrides;
  if (destination == Destination::kCluster) {
    ASSIGN_OR_RETURN(overrides, ClusterOverrides(options));
  }
  overrides.insert(overrides.end(), options.overrides.begin(), options.overrides.end());
  // In a launch, these two flags describe the rendezvous.
  if (const NodeFlags& nodes = options.nodes; destination != Destination::kLaunch) {
    if (nodes.master_port)
      overrides.push_back(absl::StrCat("torchrun.master_port=", *nodes.master_port));
    if (!nodes.rdzv_id.empty()) overrides.push_back("torchrun.rdzv_id=" + nodes.rdzv_id);
  }
  ASSIGN_OR_RETURN(v1::JobSpec spec, options.kind != JobKind::kFile || IsScript(options.target)
                                         ? LoadScript(options, overrides, destination)
                                         : LoadJobFile(options.target, overrides));
  if (destination != Destination::kCluster && spec.has_code()) {
    spec.set_working_dir(spec.code().dir());
    spec.clear_code();
  }
  if (spec.command().empty() && !arguments.empty()) {
    return BadInput("the job has no command to pass ", ValidUtf8(arguments[0]), " to");
  }
  RETURN_IF_ERROR(AppendToCommand(spec, arguments));
  return spec;
}

}  // namespace lockstep::client
